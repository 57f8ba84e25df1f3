"""A gang's pods, with tallies that keep each question about them cheap however many they are."""

from collections import Counter
from collections.abc import Hashable
from enum import IntEnum, auto
from functools import reduce
from typing import NamedTuple, TypeVar

from msgspec import structs

from muster.model.gangs import Dialect, GangSpec
from muster.model.pods import Pod

K = TypeVar("K", bound=Hashable)

_NOTHING_STATED = GangSpec()


class Stage(IntEnum):
    GATED = auto()
    PENDING = auto()
    BOUND = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    TERMINATING = auto()
    WITHDRAWN = auto()  # Deleted or ended without ever having a node.


_LIVE = (Stage.GATED, Stage.PENDING, Stage.BOUND)


def stage_of(pod: Pod) -> Stage:
    if not pod.node:
        if pod.terminating or pod.finished:
            return Stage.WITHDRAWN
        return Stage.GATED if pod.gated else Stage.PENDING
    if pod.phase == "Failed":
        return Stage.FAILED
    # A deleted pod that exits cleanly ends as Succeeded, but has not done its work.
    if pod.terminating:
        return Stage.TERMINATING
    return Stage.SUCCEEDED if pod.phase == "Succeeded" else Stage.BOUND


class Success(NamedTuple):
    """What decides whether a succeeded member still counts, and for which role."""

    run: str
    owner_uid: str
    role: str


class Members:
    def __init__(self) -> None:
        self.all: dict[str, Pod] = {}
        self.pending: dict[str, Pod] = {}
        self.bound: dict[str, Pod] = {}
        self.running = 0
        self.stages: dict[Stage, int] = {}
        self.roles: dict[tuple[Stage, str], int] = {}
        self.pending_owners: dict[str, int] = {}
        self.needing_pod_group = 0
        self._successes: dict[Success, int] = {}
        self._deleted_successes: dict[Success, int] = {}
        self._specs: dict[GangSpec, int] = {}
        self._spec: GangSpec | None = None
        self._founder: tuple[float, GangSpec] | None = None
        self._lead: Pod | None = None

    def count(self, stage: Stage) -> int:
        return self.stages.get(stage, 0)

    @property
    def successes(self) -> Counter[Success]:
        """Succeeded members. Those since deleted are remembered while any member is bound."""
        return Counter(self._successes) + Counter(self._deleted_successes)

    @property
    def has_successes(self) -> bool:
        return bool(self._successes or self._deleted_successes)

    @property
    def lead(self) -> Pod | None:
        """The oldest live member with the highest priority."""
        if self._lead is None:
            live = (pod for pod in self.all.values() if stage_of(pod) in _LIVE)
            self._lead = min(live, key=_seniority, default=None)
        return self._lead

    @property
    def spec(self) -> GangSpec:
        """What the live members state. Where they differ on the quorum, the largest is safe."""
        if self._spec is None:
            spec = reduce(GangSpec.over, self._specs or [_NOTHING_STATED])
            if self._founder:
                spec = structs.replace(self._founder[1], problem=spec.problem)
            elif len(self._specs) > 1 and spec.min_member is not None:
                largest = max(each.min_member or 0 for each in self._specs)
                spec = structs.replace(spec, min_member=largest)
            if len(self._specs) > 1 and spec.required_topology:
                keys = {key for each in self._specs for key in each.required_topology or ()}
                spec = structs.replace(spec, required_topology=tuple(sorted(keys)))
            self._spec = spec
        return self._spec

    def replace(self, old: Pod | None, new: Pod | None) -> None:
        """Add a member, update it, or remove it."""
        if new is not None:
            self.all[new.uid] = new
            self._tally(new, 1)
        if old is not None:
            self._tally(old, -1)
            if new is None:
                del self.all[old.uid]
        before, after = old and stage_of(old), new and stage_of(new)
        for stage, table in ((Stage.PENDING, self.pending), (Stage.BOUND, self.bound)):
            if new is not None and after is stage:
                table[new.uid] = new
            elif old is not None and before is stage:
                del table[old.uid]
        if old is not None and before is Stage.SUCCEEDED and after is not Stage.SUCCEEDED:
            _add(self._deleted_successes, _success(old), 1)
        if not self.bound:
            self._deleted_successes.clear()
        if not self.all:
            self._founder = self._spec = None

        live = new if after in _LIVE else None
        if self._lead is old or (live and self._lead and _seniority(live) < _seniority(self._lead)):
            self._lead = live if self._lead is not None else None

    def _tally(self, pod: Pod, step: int) -> None:
        stage = stage_of(pod)
        _add(self.stages, stage, step)
        if stage is Stage.PENDING:
            _add(self.pending_owners, pod.owner_uid, step)
        elif stage is Stage.SUCCEEDED:
            _add(self._successes, _success(pod), step)
        elif stage is Stage.BOUND and pod.phase == "Running":
            self.running += step
        membership = pod.membership
        if membership is None or stage not in _LIVE:
            return
        _add(self.roles, (stage, membership.role), step)
        self.needing_pod_group += step * membership.needs_pod_group
        if _add(self._specs, membership.spec, step) in (0, step):
            self._spec = None
        # In Koordinator, the first member with a usable size fixes the settings for good.
        founds = (
            membership.dialect is Dialect.KOORDINATOR and membership.spec.min_member is not None
        )
        if founds and step > 0 and (self._founder is None or pod.created < self._founder[0]):
            self._founder, self._spec = (pod.created, membership.spec), None


def _add(tally: dict[K, int], key: K, step: int) -> int:
    count = tally[key] = tally.get(key, 0) + step
    if not count:
        del tally[key]
    return count


def _success(pod: Pod) -> Success:
    run = pod.placement.run if pod.placement else ""
    return Success(run, pod.owner_uid, pod.role)


def _seniority(pod: Pod) -> tuple[int, float]:
    return -pod.priority, pod.created
