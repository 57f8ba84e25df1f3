"""One gang: its members, its phase, and why its pending members wait."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from muster.model.causes import Cause
from muster.model.durations import doubled
from muster.model.gangs import Dialect, GangKey, PodGroup
from muster.model.placements import Placement
from muster.model.pods import Pod
from muster.state.gangs.members import Members
from muster.state.gangs.phases import (
    Binding,
    Damaged,
    HalfBound,
    Pending,
    Phase,
    PhaseEvent,
    Running,
    Wait,
    after,
)

_EXCLUDED_SECONDS = 60.0
_FIRST_EVICTION_PAUSE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 3600.0
_NEW, _NO_WAIT = Pending(), Wait()


@dataclass(eq=False, slots=True)
class Gang:
    """Other parts read these fields, and change them only through the methods."""

    key: GangKey
    arrival: int
    members: Members = field(default_factory=Members)
    foreign: set[str] = field(default_factory=set)  # Other schedulers' pods that name the gang.
    pod_group: PodGroup | None = None
    phase: Phase = _NEW
    planned_under: str = ""  # The UID of the PodGroup that it had at its last plan.
    unreported: set[str] = field(default_factory=set)  # Pending members that lack their cause.
    is_plain_pod: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_plain_pod = self.key.dialect is Dialect.NONE

    @property
    def is_owned(self) -> bool:
        """Whether it comes from its pods' owner, so that its PodGroup is no object."""
        return self.key.dialect is Dialect.OWNER

    @property
    def empty(self) -> bool:
        return not (self.members.all or self.foreign or self.pod_group or self.plan)

    @property
    def plan(self) -> str | None:
        return self.phase.plan if isinstance(self.phase, Binding) else None

    @property
    def health(self) -> Phase:
        """The gang's phase, leaving aside a plan that is being bound."""
        return self.phase.before if isinstance(self.phase, Binding) else self.phase

    @property
    def started(self) -> bool:
        return isinstance(self.health, Running | Damaged)

    @property
    def wait(self) -> Wait:
        return self.phase.wait

    @property
    def record(self) -> Placement | None:
        """The placement record of the member that has been bound the longest."""
        return next(iter(self.members.bound.values())).placement if self.members.bound else None

    def cause_of(self, uid: str) -> Cause | None:
        return self.wait.left_out_cause if uid in self.wait.left_out else self.wait.cause

    def move(self, event: PhaseEvent, **data: Any) -> None:
        self.phase = after(self.phase, event, **data)

    def forget_decisions(self) -> None:
        self.move(PhaseEvent.LEADER_CHANGED)
        self._update(**structs.asdict(_NEW))

    def resume(self, earlier: Phase) -> None:
        """Go on with the waits that a new config interrupted, or frequent ones would end none."""
        match earlier.before if isinstance(earlier, Binding) else earlier:
            case HalfBound(first_plan=plan, since=since):
                self.move(PhaseEvent.FIRST_PLAN_FAILED, first_plan=plan, since=since)
            case Damaged(since=float(since)):
                self.move(PhaseEvent.BELOW_QUORUM, since=since)
        if earlier.wait.stalls:
            self._update_wait(stalls=earlier.wait.stalls)

    def end_run(self) -> None:
        """The gang's PodGroup has gone, so whatever had started belongs to an earlier run."""
        if self.started and isinstance(phase := self.phase, Binding):
            self.move(PhaseEvent.RUN_ENDED, plan=phase.plan, before=_NEW, failed=phase.failed)
        elif self.started:
            self.move(PhaseEvent.RUN_ENDED)

    def start_plan(self, plan_id: str, group: PodGroup | None, *, new_run: bool) -> None:
        self.planned_under = group.uid if group else ""
        if new_run and self.members.successes:
            self.members.successes.forget_collected()
        self.move(PhaseEvent.PLAN_COMMITTED, plan=plan_id, before=self.phase)
        self.wait_for(None)

    def abandon_plan(self) -> None:
        self._update_wait(abandoned_plans=self.wait.abandoned_plans + 1)

    def pause_holding(self, until: float) -> None:
        """The gang's partial holds have expired."""
        self._update_wait(hold_after=until, expired_holds=self.wait.expired_holds + 1)

    def resume_holding(self) -> None:
        self._update_wait(hold_after=0.0)

    def has_lost_members(self, counted: int) -> bool:
        """Members that a raised quorum or a further Job asks for replace nobody."""
        if not isinstance(self.phase, Damaged) or not self.members.bound:
            return False
        records = [pod.placement for pod in self.members.bound.values() if pod.placement]
        return not records or counted < max(record.quorum for record in records)

    def end_cycle(self, now: float, *, refused: bool, unfit: bool) -> None:
        self._update_wait(since=self.wait.since or now, refused=refused, unfit=unfit)
        if not self.is_plain_pod:
            cycles, members = self.phase.cycles + 1, self.members
            earlier = {uid: n for uid, n in self.phase.last_cycles.items() if uid in members.all}
            self._update(
                cycles=cycles, last_cycles=earlier | dict.fromkeys(members.pending, cycles)
            )

    def pause(self, evict_after: float, reserve_after: float, *, stalled: bool) -> None:
        wait = self.wait
        self._update_wait(
            evict_after=max(wait.evict_after, evict_after),
            reserve_after=max(wait.reserve_after, reserve_after),
            stalls=wait.stalls + stalled,
        )

    def pause_moving(self, until: float) -> None:
        if until > self.wait.move_after:
            self._update_wait(move_after=until)

    def lose_reservation(self, now: float, pause_seconds: float) -> None:
        """Twice in a row brings a pause, so that no order of ranks can make gangs go round."""
        if now < self.wait.displaced_at + pause_seconds:
            self.pause(0.0, now + pause_seconds, stalled=False)
        self._update_wait(displaced_at=now)

    def waste_eviction(self, now: float) -> None:
        """Others can take freed room before we bind, and to evict again at once might never end."""
        wasted = self.wait.wasted_evictions
        pause = doubled(_FIRST_EVICTION_PAUSE_SECONDS, wasted, _LONGEST_PAUSE_SECONDS)
        self._update_wait(evict_after=now + pause, wasted_evictions=wasted + 1)

    def note_member_lost(self, pod: Pod) -> None:
        if isinstance(self.phase, Binding) and not self.started:
            self.phase.lost.append(pod)

    def fail_first_plan(self) -> None:
        self._update(failed=True)

    def exclude(self, node: str, now: float) -> None:
        """Make a node that has failed this gang its last choice for a while."""
        nodes = {name: until for name, until in self.phase.excluded_nodes.items() if now < until}
        self._update(excluded_nodes=nodes | {node: now + _EXCLUDED_SECONDS})

    def end_wait(self) -> None:
        """A plan has been bound. Members that it left out keep only their cause."""
        wait = self.wait
        if wait.cause is None:
            self._update(wait=_NO_WAIT)
        else:
            left_out, cause = wait.left_out, wait.left_out_cause
            self._update(wait=Wait(wait.cause, left_out=left_out, left_out_cause=cause))

    def wait_for(self, cause: Cause | None) -> bool:
        """Set why the pending members wait. Returns whether that is news to them."""
        old = self.wait.cause
        if cause is not old:
            self._update_wait(cause=cause)
        news = cause is not None and (old is None or old.key != cause.key)
        if news:
            self.unreported = set(self.members.pending)
        return news

    def leave_out(self, pods: Iterable[Pod], cause: Cause | None) -> None:
        wait, uids = self.wait, frozenset(pod.uid for pod in pods)
        if uids or wait.left_out:
            self.unreported |= uids ^ wait.left_out
            if cause and wait.left_out_cause and cause.key != wait.left_out_cause.key:
                self.unreported |= uids
            self._update_wait(left_out=uids, left_out_cause=cause)

    def report_again(self) -> None:
        """What the pending members are shown beside their cause has changed."""
        self.unreported = set(self.members.pending)

    def take_unreported(self) -> list[str]:
        if not (self.unreported and self.wait.cause):
            return []
        uids, self.unreported = self.unreported, set()
        return [uid for uid in self.members.pending if uid in uids]

    def _update_wait(self, **fields: Any) -> None:
        self._update(wait=structs.replace(self.wait, **fields))

    def _update(self, **fields: Any) -> None:
        self.phase = structs.replace(self.phase, **fields)
