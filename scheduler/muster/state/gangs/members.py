"""Owns a gang's pods, with tallies that keep each question cheap however many pods there are."""

from collections.abc import Hashable
from enum import IntEnum, auto
from functools import reduce
from itertools import chain
from operator import attrgetter
from typing import TypeVar

from msgspec import structs

from muster.model.causes import Cause, Reason
from muster.model.gangs import Dialect, GangSpec
from muster.model.pods import Owner, Pod
from muster.model.subgroups import Path
from muster.state.gangs.successes import ANNOTATION, Successes

K = TypeVar("K", bound=Hashable)

_NOTHING_STATED = GangSpec()
_MIXED_BLOCKS = Cause(
    Reason.INVALID,
    "its pods state different values of muster.dev/subgroup-size or subgroup-topology.",
)
_FOR_ITS_GANG = attrgetter(
    *("node", "finished", "terminating", "membership", "labels", "owners", "placement"),
    *("queue", "priority", "protected", "requests"),
)


class Stage(IntEnum):
    GATED = auto()
    PENDING = auto()
    BOUND = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    TERMINATING = auto()
    WITHDRAWN = auto()  # Deleted or ended without ever having a node.


LIVE = (Stage.GATED, Stage.PENDING, Stage.BOUND)


LOST = Stage.FAILED, Stage.TERMINATING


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


class Members:
    def __init__(self) -> None:
        self.all: dict[str, Pod] = {}
        self.pending: dict[str, Pod] = {}
        self.bound: dict[str, Pod] = {}
        self.running = 0
        self.needing_pod_group = 0
        # The live members, by their stage and their role, and by their stage and their controller.
        self.roles: dict[tuple[Stage, str], int] = {}
        self.owners: dict[tuple[Stage, Owner | None], int] = {}
        self.paths: dict[tuple[Stage, Path], int] = {}  # The same by sub-group, if they have one.
        self.successes: Successes | None = None
        self._stages: dict[Stage, int] = {}
        self._leaders: dict[str, int] = {}  # The UIDs of those that lead, or own other members.
        self._specs: dict[GangSpec, int] = {}
        self._spec: GangSpec | None = None
        self._first_spec: tuple[float, GangSpec] | None = None
        self._lead: Pod | None = None

    def count(self, stage: Stage) -> int:
        return self._stages.get(stage, 0)

    def leaders(self, *stages: Stage) -> list[Pod]:
        """The members without which the gang is lost: drivers, masters, rank 0 and owners."""
        pods = map(self.all.get, self._leaders)
        return [pod for pod in pods if pod and stage_of(pod) in stages]

    @property
    def lead(self) -> Pod | None:
        """The oldest live member with the highest priority."""
        if self._lead is None and not self._stages.keys().isdisjoint(LIVE):
            live = (pod for pod in self.all.values() if stage_of(pod) in LIVE)
            self._lead = min(live, key=_seniority)
        return self._lead

    @property
    def spec(self) -> GangSpec:
        """What the live members state. Where they differ, the stricter value is the safe one."""
        if self._spec is None:
            specs = self._specs
            spec = reduce(GangSpec.over, specs or [_NOTHING_STATED])
            if self._first_spec:
                spec = structs.replace(self._first_spec[1], problem=spec.problem)
            elif len(specs) > 1 and spec.min_member is not None:
                spec = structs.replace(spec, min_member=max(e.min_member or 0 for e in specs))
            if len(specs) > 1 and spec.required_topology:
                lists = sorted({each.required_topology or () for each in specs})
                spec = structs.replace(spec, required_topology=tuple(dict.fromkeys(chain(*lists))))
            if len({(e.subgroup_size, e.subgroup_topology) for e in specs if e.subgroup_size}) > 1:
                spec = structs.replace(spec, problem=spec.problem or _MIXED_BLOCKS)
            if any(each.preemptible is False for each in specs):
                spec = structs.replace(spec, preemptible=False)
            self._spec = spec
        return self._spec

    def is_same_member(self, old: Pod, new: Pod) -> bool:
        """Most updates of a running pod change nothing that its gang depends on."""
        return _FOR_ITS_GANG(old) == _FOR_ITS_GANG(new) and old.annotations == new.annotations

    def update_bound(self, pod: Pod) -> None:
        self.running += (pod.phase == "Running") - (self.bound[pod.uid].phase == "Running")
        self.all[pod.uid] = self.bound[pod.uid] = pod
        if self._lead and self._lead.uid == pod.uid:
            self._lead = pod

    def replace(self, old: Pod | None, new: Pod | None) -> None:
        """Add a member, update it, or remove it."""
        before, after = old and stage_of(old), new and stage_of(new)
        if new and after:
            self.all[new.uid] = new
            self._tally(new, after, 1)
            text = new.annotations.get(ANNOTATION)
            if text and not (old and old.annotations.get(ANNOTATION) == text):
                self._successes().load(text)
        if old and before:
            self._tally(old, before, -1)
            if new is None:
                del self.all[old.uid]
        if old and before is not after:
            self.pending.pop(old.uid, None)
            self.bound.pop(old.uid, None)
        if new and after is Stage.PENDING:
            self.pending[new.uid] = new
        elif new and after is Stage.BOUND:
            self.bound[new.uid] = new
        if not self.all:
            self._first_spec = self._spec = None
        lead, live = self._lead, new if after in LIVE else None
        outranks = lead and live and _seniority(live) < _seniority(lead)
        if outranks or (lead and lead is old) or (new and len(self.all) == 1):
            self._lead = live

    def _successes(self) -> Successes:
        """Made on demand, since every plain pod has a `Members`."""
        if self.successes is None:
            self.successes = Successes()
        return self.successes

    def _tally(self, pod: Pod, stage: Stage, step: int) -> None:
        _add(self._stages, stage, step)
        membership = pod.membership
        if stage is Stage.SUCCEEDED:
            self._successes().count(pod, step)
        if membership is None or stage not in LIVE:
            return
        self.running += step * (stage is Stage.BOUND and pod.phase == "Running")
        self.needing_pod_group += step * membership.needs_pod_group
        _add(self.roles, (stage, membership.role), step)
        _add(self.owners, (stage, pod.owners[0] if pod.owners else None), step)
        if membership.subgroup or membership.block:
            _add(self.paths, (stage, membership.path), step)
        if pod.leads:
            _add(self._leaders, pod.uid, step)
        for owner in pod.owners:
            if owner.kind == "Pod":
                _add(self._leaders, owner.uid, step)
        if _add(self._specs, membership.spec, step) in (0, step):
            self._spec = None
        # In Koordinator, the first member with a usable size fixes the settings for good.
        sized = membership.dialect is Dialect.KOORDINATOR and membership.spec.min_member is not None
        if sized and step > 0 and (self._first_spec is None or pod.created < self._first_spec[0]):
            self._first_spec, self._spec = (pod.created, membership.spec), None


def _add(tally: dict[K, int], key: K, step: int) -> int:
    count = tally[key] = tally.get(key, 0) + step
    if not count:
        del tally[key]
    return count


def _seniority(pod: Pod) -> tuple[int, float]:
    return -pod.priority, pod.created
