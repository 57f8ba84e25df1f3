"""The coscheduling plugin of kubernetes-sigs/scheduler-plugins: `scheduling.x-k8s.io`."""

import msgspec

from muster.kube.dialects.adapter import Adapter, CommonSpec, Report, Status, pods_in
from muster.kube.wire.common import Metadata, timestamp
from muster.model.gangs import Dialect, GangSpec, Membership, PodGroup, Progress

FINAL_PHASES = ("Finished", "Failed")

_GROUP_NAME = "scheduling.x-k8s.io/pod-group"
# These go with the pods, so that anything that a pod or its PodGroup states comes first.
_DEFAULTS = GangSpec(wait_seconds=60)


class SchedulerPlugins(Adapter):
    dialect = Dialect.SCHEDULER_PLUGINS
    api_version = "scheduling.x-k8s.io/v1alpha1"
    usual_schedulers = ("scheduler-plugins-scheduler",)

    def membership(self, pod: Metadata) -> Membership | None:
        name = pod.labels.get(_GROUP_NAME)
        return Membership(self.dialect, name, _DEFAULTS, needs_pod_group=True) if name else None

    def settings(self, metadata: Metadata, spec: object) -> GangSpec:
        wire = msgspec.convert(spec, CommonSpec)
        return GangSpec(
            min_member=wire.quorum,
            min_resources=wire.resources,
            wait_seconds=wire.timeout_seconds,
        )

    def report(self, group: PodGroup, progress: Progress, now: float) -> Report:
        if group.status.get("phase") in FINAL_PHASES:
            return Report({})
        enough = pods_in(progress) >= max(progress.min_member, 1)
        phase = late_phase(progress) or ("Scheduling" if enough else "Pending")
        return Report(status_with(phase, group, progress, now))


def late_phase(progress: Progress) -> str | None:
    """The phase of a gang whose quorum has run. This API's predecessor has the same ones."""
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
