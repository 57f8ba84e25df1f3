"""Reads manifests for the oracle, without the scheduler's decoders."""

import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

GPU = "nvidia.com/gpu"
CPU = "cpu"
PRODUCT = "nvidia.com/gpu.product"
CARD_GB = 16  # GPUs are counted in gb, so that a slice is a whole number too.


@dataclass(frozen=True)
class Node:
    name: str
    cards: int
    cpus: int
    sliced: bool
    model: str | None


@dataclass(frozen=True)
class Queue:
    name: str
    parent: str | None
    guarantee: dict
    limit: dict
    weight: int
    fair_share: bool


@dataclass(frozen=True, eq=False)
class Pod:
    name: str
    gang: str
    group: str  # The gangs that start and go together.
    quorum: int
    queue: str
    priority: int
    protected: bool
    evicts: bool
    gb: int
    cpus: int
    model: str | None

    def __repr__(self):
        return self.name


def read_node(manifest):
    labels, has = manifest["metadata"]["labels"], manifest["status"]["allocatable"]
    sliced = "muster.dev/gpu-slicing" in labels
    name = manifest["metadata"]["name"]
    return Node(name, int(has.get(GPU, 0)), int(has[CPU]), sliced, labels.get(PRODUCT))


def read_queue(manifest):
    def amounts(field):
        written = spec.get(field, {}).items()
        return {key: Fraction(text) * (1 if key == CPU else CARD_GB) for key, text in written}

    spec = manifest["spec"]
    return Queue(
        manifest["metadata"]["name"],
        spec.get("parent"),
        amounts("guarantee"),
        amounts("limit"),
        spec.get("weight", 1),
        spec.get("reclaim") == "FairShare",
    )


def read_pod(manifest):
    name, spec = manifest["metadata"]["name"], manifest["spec"]
    keys = manifest["metadata"]["labels"] | manifest["metadata"]["annotations"]
    asks = spec["containers"][0]["resources"]["limits"]
    slices = (re.fullmatch(rf"{GPU}-(\d+)gb", key) for key in asks)
    gang = keys.get("muster.dev/pod-group", name.rsplit("-", 1)[0])
    return Pod(
        name,
        gang,
        keys.get("muster.dev/gang-group", gang),
        int(keys.get("muster.dev/min-member", 1)),
        keys["muster.dev/queue"],
        spec.get("priority", 0),
        keys.get("muster.dev/preemptible") == "false",
        spec.get("preemptionPolicy") != "Never",
        CARD_GB * int(asks.get(GPU, 0)) + sum(int(each[1]) for each in slices if each),
        int(asks[CPU]),
        spec.get("nodeSelector", {}).get(PRODUCT),
    )


def grouped(pods, field):
    groups = {}
    for pod in pods:
        groups.setdefault(getattr(pod, field), []).append(pod)
    return groups


def quorum_of(pods):
    """The pods without which a group cannot start. A gang with spare members has equal ones."""
    return [pod for gang in grouped(pods, "gang").values() for pod in gang[: gang[0].quorum]]


def cost(pods, guarantee=()):
    """GPUs of a model that `guarantee` names count toward that entry alone."""
    amounts = Counter()
    for pod in pods:
        entry = f"{GPU}@{pod.model}"
        amounts[entry if entry in guarantee else GPU] += pod.gb
        amounts[CPU] += pod.cpus
    return +amounts
