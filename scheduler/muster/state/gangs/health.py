"""Moves a gang that has no plan under way into the phase that its members show."""

from collections.abc import Iterable

from muster.model.gangs import MatchPolicy
from muster.model.placements import Placement, fingerprint
from muster.model.pods import Pod
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.groups import GangGroups
from muster.state.gangs.members import LOST, stage_of
from muster.state.gangs.phases import Binding, Damaged, HalfBound, Pending, PhaseEvent, Running


class Health:
    def __init__(self, gangs: GangCache, groups: GangGroups) -> None:
        self._gangs = gangs
        self._groups = groups
        self._first_of_term = next(gangs.arrivals)

    def assess(self, gangs: Iterable[Gang], now: float) -> None:
        records: dict[Gang, list[Placement]] = {}
        for gang in gangs:
            phase = gang.phase
            if not gang.is_plain_pod:
                self._assess(gang, records, now)
            elif gang.plan:
                gang.move(PhaseEvent.NO_MEMBERS)
            # Only under a match policy does a gang's status depend on its phase.
            if (
                gang.phase is not phase
                and gang.members.all
                and self._gangs.status(gang).spec.match_policy
            ):
                self._gangs.refresh(gang)

    def failed_first_plan(self, gang: Gang, known: dict[Gang, list[Placement]]) -> str:
        """The first plan, if any, whose bound pods name one of the gang's pending pods as a peer.

        `known` saves walking one gang group again for each of its gangs.
        """
        members, status = gang.members, self._gangs.status(gang)
        lost = (p for p in members.all.values() if stage_of(p) in LOST)
        if not members.pending or (
            members.bound and (not status.quorum or status.is_quorate(lost))
        ):
            return ""  # The gang may have been whole once, with members that its first plan lacked.
        if not (members.bound or gang.phase.cycles or gang.arrival < self._first_of_term):
            return ""  # No leader has had a plan for the gang.
        if gang not in known:
            linked = self._groups.linked(gang)
            pods = (pod for each in linked for pod in each.members.bound.values())
            known[gang] = [pod.placement for pod in pods if pod.placement]
            known |= {each: known[gang] for each in linked if self._groups.names(each, gang)}
        pending = set(map(fingerprint, members.pending)) if known[gang] else set()
        return next((each.plan for each in known[gang] if not pending.isdisjoint(each.peers)), "")

    def survivors(self, gang: Gang, first_plan: str) -> list[Pod]:
        """A gang's bound members, and those that its siblings got from the same first plan."""
        return [
            pod
            for each in (self._groups.linked(gang) if first_plan else [gang])
            for pod in each.members.bound.values()
            if each is gang or (pod.placement and pod.placement.plan == first_plan)
        ]

    def _assess(self, gang: Gang, records: dict[Gang, list[Placement]], now: float) -> None:
        status, phase, health = self._gangs.status(gang), gang.phase, gang.health
        if status.quorum is None:  # Nothing shows a change, so the gang stays as it was.
            has_quorum, lives = isinstance(health, Running), gang.started
        else:
            has_quorum = status.quorate and status.counted > 0
            once = gang.started and status.spec.match_policy is MatchPolicy.ONCE_SATISFIED
            lives = status.counted > 0 or once
        had_quorum = isinstance(phase, Binding) and phase.lost and status.is_quorate(phase.lost)
        since = health.since if isinstance(health, HalfBound | Damaged) and not had_quorum else None
        since = now if since is None else since

        if has_quorum:
            if not isinstance(phase, Running):
                gang.move(PhaseEvent.QUORUM_MET)
        elif not (gang.started or had_quorum) and (plan := self._half_bound_by(gang, records)):
            if not isinstance(phase, HalfBound):
                gang.move(PhaseEvent.FIRST_PLAN_FAILED, first_plan=plan, since=since)
        elif lives:
            gang.move(PhaseEvent.BELOW_QUORUM, since=since if gang.members.bound else None)
        elif not isinstance(phase, Pending):
            gang.move(PhaseEvent.NO_MEMBERS)

    def _half_bound_by(self, gang: Gang, records: dict[Gang, list[Placement]]) -> str:
        if isinstance(gang.health, HalfBound):
            plan = gang.health.first_plan
        elif isinstance(gang.phase, Binding) and gang.phase.failed:
            plan = gang.phase.plan
        else:
            return self.failed_first_plan(gang, records) if self._gangs.status(gang).quorum else ""
        return plan if self.survivors(gang, plan) else ""
