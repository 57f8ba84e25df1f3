"""What the simulated controllers share: an owner's spec, and how its next pod is made."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Generic, TypeAlias, TypeVar

from msgspec import Meta, Struct, structs

from muster.model.catalog import Entry
from muster.model.placements import CARDS, PLACEMENT
from muster.model.pods import Owner, Pod
from muster.simulator.manifests import Manifest
from muster.state.events import Event, PodUpdated

Count: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
Names: TypeAlias = set[tuple[str, str]]  # The namespace and name of every pod so far.
# Gives a pod's manifest as it is stored, or None to refuse the pod.
Webhook: TypeAlias = Callable[[dict[str, Any]], dict[str, Any] | None]


class NewPod(Struct, frozen=True):
    """What a controller adds to its template."""

    name: str
    uid: str
    owner: Owner
    labels: Mapping[str, str]
    webhook: Webhook | None


class OwnerSpec(Entry, frozen=True):
    """Travels with a cluster's objects, though only the simulator reads it."""

    kind: str
    uid: str
    created: float = 0.0
    # Gives a pod, after the objects that are made for it. Without it, new pods copy an old one.
    template: Callable[[NewPod], list[Event]] | None = None
    manifest: Manifest | None = None


class Apply(Struct, frozen=True):
    """An object other than a pod has changed, or a pod that has ended is gone."""

    event: Event
    not_before: float = 0.0


class Delete(Struct, frozen=True):
    uid: str
    reason: str


class Wake(Struct, frozen=True):
    """Sync the controller again at this time."""

    at: float


S = TypeVar("S", bound=OwnerSpec)


class Controller(ABC, Generic[S]):
    """The controller of one owner."""

    def __init__(self, spec: S, names: Names) -> None:
        self.spec = spec
        self.namespace, _, self.name = spec.key.partition("/")
        self.pods: list[Pod] = []  # All that it has had, oldest first, as they first were.
        self.webhook: Webhook | None = None
        self._refused = False  # The webhook has refused its latest pod.
        self._names = names
        self._numbers = itertools.count()
        self._owner = Owner(spec.kind, self.name, spec.uid, controller=True)

    @abstractmethod
    def adopt(self, pod: Pod) -> None:
        """Take in a pod that exists at the start."""

    @abstractmethod
    def observe(self, pod: Pod, now: float) -> None:
        """A pod has started, begun to terminate, or finished. One that is gone has failed."""

    @abstractmethod
    def create(self, now: float) -> Iterator[Event]:
        """The pods that are due."""

    @property
    def has_more(self) -> bool:
        """Whether it will create further pods even if none is evicted."""
        return False

    def sync(self, now: float) -> Iterator[Event | Delete | Wake]:
        return self.create(now)

    def _free_name(self, candidates: Iterator[str] | None = None) -> str:
        candidates = candidates or (f"{self.name}-{number}" for number in self._numbers)
        return next(name for name in candidates if (self.namespace, name) not in self._names)

    def _make(
        self, name: str, labels: Mapping[str, str], now: float, like: Pod | None = None
    ) -> list[Event]:
        """The pod comes last, and is `self.pods[-1]` afterwards. Empty if it is refused."""
        new = NewPod(name, f"{self.spec.uid}/{len(self.pods)}", self._owner, labels, self.webhook)
        made = (
            self.spec.template(new)
            if self.spec.template
            else [PodUpdated(_copy(like or self.pods[-1], new))]
        )
        self._refused = not made
        if self._refused:
            return []
        *others, last = made
        assert isinstance(last, PodUpdated)
        self._names.add((self.namespace, name))
        self.pods.append(structs.replace(last.pod, created=now))
        return [*others, PodUpdated(self.pods[-1])]


def _copy(pod: Pod, new: NewPod) -> Pod:
    # An ephemeral volume's claim goes with its pod, and the template for another is not at hand.
    claims = tuple(each for each in pod.shape.claims if not each.ephemeral)
    return Pod(
        new.uid,
        pod.namespace,
        new.name,
        pod.requests,
        pod.shape if claims == pod.shape.claims else structs.replace(pod.shape, claims=claims),
        labels={**pod.labels, **new.labels},
        annotations={k: v for k, v in pod.annotations.items() if k not in (PLACEMENT, CARDS)},
        owners=pod.owners,
        scheduler_name=pod.scheduler_name,
        priority=pod.priority,
        membership=pod.membership,
        settings=pod.settings,
        scheduling_group=pod.scheduling_group,
        leads=pod.leads and new.labels.items() <= pod.labels.items(),  # Not at another index.
        immune=pod.immune,
        never_evicts=pod.never_evicts,
        deadline_seconds=pod.deadline_seconds,
        stated_grace_seconds=pod.stated_grace_seconds,
        problem=pod.problem,
    )
