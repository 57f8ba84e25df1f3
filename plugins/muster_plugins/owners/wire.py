"""What the objects and pods of every operator have in common."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Generic, TypeAlias, TypeVar

import msgspec

from muster.framework import Pod
from muster.model.errors import InputError, quoted
from muster.model.wire import Metadata, Wire

Spec = TypeVar("Spec")
Status = TypeVar("Status")

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

NO_TEMPLATE = msgspec.Raw(b"{}")
_NUMBER = re.compile("[0-9]{1,10}")


class Object(Wire, Generic[Spec, Status], frozen=True):
    metadata: Metadata
    spec: Spec
    status: Status | None = None


class Condition(Wire, frozen=True):
    type: str = ""
    status: str = ""


def holds(conditions: Iterable[Condition] | None, *types: str) -> bool:
    return any(each.type in types and each.status == "True" for each in conditions or ())


def value(pod: Pod, key: str) -> str:
    return pod.labels.get(key) or pod.annotations.get(key, "")


def block_size(annotations: Mapping[str, str]) -> int:
    """Zero if none is stated. An invalid one is reported where Muster's keys are read."""
    text = annotations.get("muster.dev/subgroup-size", "")
    return int(text) if _NUMBER.fullmatch(text) else 0


def labels_of(pod: Pod, *keys: str) -> dict[str, str]:
    return {key: pod.labels[key] for key in keys if key in pod.labels}


def number(pod: Pod, key: str) -> int | None:
    """None if the pod lacks the key."""
    text = value(pod, key)
    if text and not _NUMBER.fullmatch(text):
        raise InputError(f"{key} is {quoted(text)} on its pod {pod.name}, which is not a number")
    return int(text) if text else None
