"""Owns what has been reported on each gang's PodGroup and members, so that only news is written."""

from muster.model.causes import Cause
from muster.model.gangs import Dialect, PodGroup, Progress
from muster.state.effects import AnnotatePod, Emit, ReportPod, ReportProgress
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.members import Stage
from muster.state.gangs.readiness import has_timed_out
from muster.state.gangs.successes import ANNOTATION


class Reports:
    def __init__(self, gangs: GangCache, emit: Emit) -> None:
        self._gangs = gangs
        self._emit = emit
        self._progress: dict[Gang, tuple[str, Progress]] = {}  # With the PodGroup's version.
        self._successes: dict[Gang, tuple[str, int]] = {}  # On which pod, and how many.
        self._claimed: dict[Gang, str] = {}  # The UID of a PodGroup that has had only our pods.

    def has_reported(self, gang: Gang) -> bool:
        return gang in self._progress

    def forget(self, gang: Gang) -> None:
        for table in (self._progress, self._successes, self._claimed):
            table.pop(gang, None)

    def repeat(self) -> None:
        """Earlier writes may have gone astray, so every report is made again."""
        self._progress.clear()
        self._successes.clear()
        for gang in self._gangs:
            self._gangs.touch(gang)

    def on_members(self, gang: Gang) -> None:
        for uid in gang.take_unreported():
            self._emit(ReportPod(uid))
        if gang.members.successes:
            self._store_successes(gang)

    def on_pod_group(
        self, gang: Gang, group: PodGroup, cause: Cause | None, now: float, *, admitted: bool
    ) -> None:
        status, members, lead = self._gangs.status(gang), gang.members, gang.members.lead
        progress = Progress(
            min_member=status.minimum or 0,
            unbound=len(members.pending) + members.count(Stage.GATED),
            bound=len(members.bound),
            running=members.running,
            succeeded=members.count(Stage.SUCCEEDED),
            failed=members.count(Stage.FAILED),
            terminating=members.count(Stage.TERMINATING),
            owners=tuple((owner.kind, owner.name) for owner in lead.owners) if lead else (),
            timed_out=has_timed_out(gang, status, now),
            planned=gang.planned_under == group.uid,
            admitted=admitted,
            problem=status.spec.problem,
            cause=cause,
        )
        if self._progress.get(gang) != (group.resource_version, progress):
            self._progress[gang] = group.resource_version, progress
            self._emit(ReportProgress(group, progress))

    def reports_status_of(self, gang: Gang, group: PodGroup) -> bool:
        """Whether a PodGroup is ours, and this is the gang whose members its status counts."""
        gangs, owner = self._gangs, self._gangs[group.key]
        same_name = gangs.with_same_name(group.key.namespace, group.key.name)
        for user in (owner, *same_name):
            if user.members.all and (user is gang or gangs.pod_group_of(user.key) is group):
                self._claimed[owner] = group.uid
                return user is gang
        if owner.foreign:
            self._claimed.pop(owner, None)
        users = (each for each in same_name if each.key.dialect is Dialect.MUSTER)
        if gang is not owner or any(each.foreign for each in (owner, *users)):
            return False
        usual = not gangs.scheduler_names.isdisjoint(group.usual_schedulers)
        return self._claimed.get(owner) == group.uid or usual or group.names_muster

    def _store_successes(self, gang: Gang) -> None:
        """Only a gang that is short without its successes would miss them after a restart."""
        members, status = gang.members, self._gangs.status(gang)
        pod = next(iter(members.bound.values()), None) or members.lead
        count, minimum = status.counted - len(members.bound), status.minimum or 0
        has_groups = status.spec.role_minimums or (status.quorum and status.quorum.by_subgroup)
        needed = status.successes and (len(members.bound) < minimum or has_groups)
        if not (pod and needed and members.successes):
            return
        if self._successes.get(gang) != (pod.uid, min(count, minimum)):
            self._successes[gang] = pod.uid, min(count, minimum)
            text = members.successes.dump(status.successes, minimum)
            if pod.annotations.get(ANNOTATION) != text:
                self._emit(AnnotatePod(pod, {ANNOTATION: text}))
