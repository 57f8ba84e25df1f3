"""Brings each dirty gang up to date: its phase, its place in the queue, and what is reported."""

from muster.framework import HoldKind
from muster.model.gangs import GangKey, PodGroup
from muster.state.admission.assumed import AssumedUsages
from muster.state.admission.parking import Parking
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.admission.waiting_gangs import WaitingGangs
from muster.state.binding.plans import BindingPlans
from muster.state.binding.releases import Releases
from muster.state.binding.repair import Repairs
from muster.state.cache.holds import HoldCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.groups import GangGroups
from muster.state.gangs.health import Health
from muster.state.gangs.reports import Reports
from muster.state.leadership import Leadership
from muster.state.provisioning.requests import Provisioning
from muster.state.timers import Timers


class GangReview:
    def __init__(
        self,
        leadership: Leadership,
        holds: HoldCache,
        gangs: GangCache,
        timers: Timers[GangKey],
        groups: GangGroups,
        health: Health,
        reports: Reports,
        assumed: AssumedUsages,
        suspended: SuspendedWorkloads,
        waiting: WaitingGangs,
        parking: Parking,
        provisioning: Provisioning,
        plans: BindingPlans,
        repairs: Repairs,
        releases: Releases,
    ) -> None:
        self._leadership = leadership
        self._holds = holds
        self._gangs = gangs
        self._timers = timers
        self._groups = groups
        self._health = health
        self._reports = reports
        self._assumed = assumed
        self._suspended = suspended
        self._waiting = waiting
        self._parking = parking
        self._provisioning = provisioning
        self._plans = plans
        self._repairs = repairs
        self._releases = releases

    def review(self, gangs: list[Gang], now: float) -> None:
        if self._leadership.leading:
            # All are assessed first, since a gang's readiness depends on its siblings' phases.
            self._assess(gangs, now)
            if followers := self._groups.followers_of(gangs, now):
                self._assess(followers, now)
                gangs += followers
            for gang in gangs:
                if not (gang.is_plain_pod and gang.empty):
                    self._review_gang(gang, now)
        for gang in gangs:
            if gang.empty and not self._holds.of(gang.key, HoldKind.REPLACEMENT):
                self._forget(gang)

    def _assess(self, gangs: list[Gang], now: float) -> None:
        self._health.assess([gang for gang in gangs if not self._plans.of(gang)], now)

    def _forget(self, gang: Gang) -> None:
        self._timers.set(gang.key)
        self._waiting.forget(gang)
        self._parking.forget(gang)
        self._reports.forget(gang)
        self._groups.forget(gang)
        self._gangs.forget(gang)

    def _review_gang(self, gang: Gang, now: float) -> None:
        review_at = self._repairs.review(gang, now)
        self._waiting.review(gang, now)
        review_at = min(review_at, self._releases.review(gang, now))
        self._parking.review(gang)
        self._assumed.note_gang(gang)
        if not gang.is_plain_pod:
            review_at = min(review_at, self._provisioning.review(gang, now))
        if not (gang.is_plain_pod or gang.is_owned) and (
            group := self._gangs.status(gang).pod_group
        ):
            self._report(gang, group, now)
            if group.needs_lock and group.deadline is not None and now < group.deadline:
                review_at = min(review_at, group.deadline)
        self._reports.on_members(gang)
        self._timers.set(gang.key, review_at)

    def _report(self, gang: Gang, group: PodGroup, now: float) -> None:
        reports, has_pods = self._reports.reports_status_of(gang, group), bool(gang.members.all)
        if gang.key == group.key:
            self._suspended.put_pod_group(group, awaits_pods=reports and not has_pods)
        suspended = None if has_pods else self._suspended.by_key.get(group.key)
        if reports and suspended is None:
            plan = self._plans.of(gang)
            cause = (plan.waiting if plan else None) or gang.wait.cause
            self._reports.on_pod_group(gang, group, cause, now, admitted=True)
        elif reports and suspended and suspended.cause:  # Its first verdict brings another review.
            self._reports.on_pod_group(gang, group, suspended.cause, now, admitted=False)
