"""The objects, other than pods, nodes and PodGroups, that placement looks things up in."""

from collections.abc import Mapping

from msgspec import Struct

from muster.model.selectors import LabelSelector


class Entry(Struct, frozen=True):
    key: str  # "namespace/name", or the name alone for a cluster-scoped kind.


class Namespace(Entry, frozen=True):
    labels: Mapping[str, str]


class PriorityClass(Entry, frozen=True):
    value: int


class DisruptionBudget(Entry, frozen=True):
    selector: LabelSelector | None  # None matches no pod.
    allowed: int
    disrupted: frozenset[str]  # The names of pods that `allowed` accounts for already.


class Job(Entry, frozen=True):
    uid: str
    concurrency: int  # How many pods it runs at once.
    succeeded: int
