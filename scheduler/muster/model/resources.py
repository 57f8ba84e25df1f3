"""Resource quantities, as exact integers: millicores for CPU, whole units for all else."""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias, TypeVar

from muster.model.errors import InputError, quoted

K = TypeVar("K")

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
GPU = "nvidia.com/gpu"
# Quota counts GPUs in millionths, since a slice costs its share of a card.
GPU_PARTS = 1_000_000
# Claimed devices have a resource of their own, which no container can request and no kubelet offer.
CLAIMED = " (claimed)"
CLAIMED_GPU = GPU + CLAIMED  # In `GPU_PARTS`, since a MIG device is a part of a card.

Resources: TypeAlias = Mapping[str, int]

# Half of int64's range, so that the difference of two amounts fits in an array.
LARGEST_AMOUNT = 2**62 - 1

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", start=1)}
_DECIMAL = {
    suffix: Fraction(1000) ** power
    for power, suffix in enumerate(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"], start=-3)
}
_QUANTITY = re.compile(
    r"\+?(?P<number>[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})"
    r"(?:[eE](?P<exponent>[+-]?[0-9]{1,3})|(?P<suffix>[KMGTPE]i|[numkMGTPE]?))"
)
_GPU_NAME = re.compile(r"[^/]+/gpu.*|gpu\.intel\.com/.+|nvidia\.com/mig-.+")


@lru_cache(maxsize=4096)
def parse_milli(text: str) -> int:
    """Thousandths in a Kubernetes quantity, rounded up as the API server stores it."""
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        raise InputError(f"{quoted(text)} is not a quantity such as 2, 500m or 16Gi")
    if match["exponent"]:
        scale = Fraction(10) ** int(match["exponent"])
    else:
        scale = Fraction(_BINARY.get(match["suffix"]) or _DECIMAL[match["suffix"]])
    return math.ceil(Fraction(match["number"]) * scale * 1000)


def from_milli(amounts: Mapping[str, int]) -> dict[str, int]:
    """Round thousandths up to each resource's unit, and leave out the zeros."""
    return {
        name: min(milli if name == CPU else -(-milli // 1000), LARGEST_AMOUNT)
        for name, milli in amounts.items()
        if milli
    }


def format_amount(resource: str, amount: int) -> str:
    """An amount as a person would write it in a manifest."""
    if resource == CPU:
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if resource == CLAIMED_GPU:
        return f"{round(amount / GPU_PARTS, 3):g}"
    if "/" not in resource and resource != PODS:
        for suffix, size in reversed(_BINARY.items()):
            if amount >= size:
                return f"{amount / size:.4g}{suffix}"
    return str(amount)


@lru_cache(maxsize=1024)
def is_gpu(resource: str) -> bool:
    """Whether the resource is some vendor's GPU, or a part of one."""
    return _GPU_NAME.fullmatch(resource) is not None


def is_claimed(resource: str) -> bool:
    return resource.endswith(CLAIMED)


def whole_gpus(amounts: Resources) -> float:
    """The NVIDIA GPUs that are counted or claimed, and not sliced."""
    return amounts.get(GPU, 0) + amounts.get(CLAIMED_GPU, 0) / GPU_PARTS


def main_resource(requests: Resources) -> str:
    """The resource by which idle room is measured for such pods."""
    return next(filter(is_gpu, requests), CPU if CPU in requests else PODS)


def total(amounts: Iterable[Resources]) -> dict[str, int]:
    result: dict[str, int] = {}
    for resources in amounts:
        for name, amount in resources.items():
            result[name] = result.get(name, 0) + amount
    return result


def times(amounts: Resources, count: int) -> dict[str, int]:
    return {name: amount * count for name, amount in amounts.items() if count}


def add_to(sums: dict[K, int], amounts: Mapping[K, int], sign: int) -> None:
    """Keep running totals, which have no zeros."""
    for name, amount in amounts.items():
        if left := sums.get(name, 0) + sign * amount:
            sums[name] = left
        else:
            sums.pop(name, None)


def largest(amounts: Iterable[Resources]) -> dict[str, int]:
    """The largest of the amounts, resource by resource."""
    result: dict[str, int] = {}
    for resources in amounts:
        for name, amount in resources.items():
            result[name] = max(result.get(name, 0), amount)
    return result


def excess(amounts: Resources, over: Resources) -> dict[str, int]:
    """What is left of `amounts` once `over` is taken away. Nothing goes below zero."""
    return {name: left for name in amounts if (left := amounts[name] - over.get(name, 0)) > 0}
