"""The coscheduling plugin of kubernetes-sigs/scheduler-plugins: `scheduling.x-k8s.io`."""

from muster.kube.dialects.adapter import Adapter, Report, Status, pods_in
from muster.model.gangs import Dialect, GangSpec, Membership, PodGroup, Progress
from muster.model.wire import Metadata, timestamp

FINAL_PHASES = ("Finished", "Failed")

_GROUP_NAME = "scheduling.x-k8s.io/pod-group"
# The defaults go in each pod's membership, so that any setting on a pod or PodGroup beats them.
_DEFAULTS = GangSpec(wait_seconds=60)


class SchedulerPlugins(Adapter):
    dialect = Dialect.SCHEDULER_PLUGINS
    api_version = "scheduling.x-k8s.io/v1alpha1"
    usual_schedulers = ("scheduler-plugins-scheduler",)

    def membership(self, pod: Metadata) -> Membership | None:
        name = pod.labels.get(_GROUP_NAME)
        return Membership(self.dialect, name, _DEFAULTS, needs_pod_group=True) if name else None

    def report(self, group: PodGroup, progress: Progress, now: float) -> Report:
        if group.status.get("phase") in FINAL_PHASES:
            return Report({})
        enough = pods_in(progress) >= max(progress.min_member, 1)
        phase = phase_after_start(progress) or ("Scheduling" if enough else "Pending")
        return Report(status_with(phase, group, progress, now))


def phase_after_start(progress: Progress) -> str | None:
    """The phase of a gang whose quorum has run. Koordinator's PodGroup has the same phases."""
    quorum, alive_or_done = max(progress.min_member, 1), progress.running + progress.succeeded
    if progress.succeeded >= quorum:
        return "Finished"
    if progress.failed and progress.failed + alive_or_done >= quorum:
        return "Failed"
    return "Running" if alive_or_done >= quorum else None


def status_with(phase: str, group: PodGroup, progress: Progress, now: float) -> Status:
    status: Status = {
        "phase": phase,
        "running": progress.running,
        "succeeded": progress.succeeded,
        "failed": progress.failed,
    }
    if phase != "Pending":
        status["scheduleStartTime"] = group.status.get("scheduleStartTime") or timestamp(now)
        if progress.owners:
            owners = (f"{group.key.namespace}/{name}" for _, name in progress.owners)
            status["occupiedBy"] = ",".join(sorted(owners))
    return status
