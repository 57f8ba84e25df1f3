"""Kubernetes' own PodGroup, of `scheduling.k8s.io`, which a pod names in `spec.schedulingGroup`."""

from typing import Any

import msgspec
from msgspec import structs

from muster.kube.dialects.adapter import Adapter, Report, conditions_of, placed_in, put_condition
from muster.kube.dialects.settings import label_key, read_settings, unsupported
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError
from muster.model.gangs import Dialect, GangSpec, Membership, PodGroup, Progress, SchedulingGroup
from muster.model.wire import Metadata, Wire, timestamp

_V1ALPHA2 = "scheduling.k8s.io/v1alpha2"
_HIGHEST_USER_PRIORITY = 1_000_000_000
# For a `basic` PodGroup that constrains its members as a whole, which makes them a gang after all.
_DEFAULTS = GangSpec(min_member=1)


class _Gang(Wire, frozen=True):
    min_count: int


class _Policy(Wire, frozen=True):
    basic: dict[str, Any] | None = None
    gang: _Gang | None = None


class _Key(Wire, frozen=True):
    key: str


class _Constraints(Wire, frozen=True):
    topology: tuple[_Key, ...] | None = None


class _Spec(Wire, frozen=True):
    scheduling_policy: _Policy
    scheduling_constraints: _Constraints = _Constraints()
    disruption_mode: str | dict[str, Any] = "Pod"  # v1alpha2 has a word, and the others an object.
    priority_class_name: str = ""
    priority: int = 0
    preemption_policy: str = ""
    resource_claims: tuple[Any, ...] = ()
    parent_composite_pod_group_name: str = ""


class Kubernetes(Adapter):
    dialect = Dialect.KUBERNETES
    api_version = "scheduling.k8s.io/v1beta1"
    other_versions = ("scheduling.k8s.io/v1alpha3", _V1ALPHA2)
    usual_schedulers = ()
    rights = ("patch status",)

    def membership(self, pod: Metadata) -> Membership | None:
        """No label or annotation names such a PodGroup: see `read_scheduling_group`."""
        return None

    def settings(self, metadata: Metadata, spec: object) -> GangSpec:
        wire = msgspec.convert(spec, _Spec)
        gang = wire.scheduling_policy.gang
        if (gang is None) == (wire.scheduling_policy.basic is None):
            raise InputError("schedulingPolicy must have either basic or gang")
        if gang and gang.min_count < 1:
            raise InputError(f"minCount is {gang.min_count}, and must be at least 1")
        keys = (label_key(each.key) for each in wire.scheduling_constraints.topology or ())
        return GangSpec(
            min_member=gang.min_count if gang else None,
            required_topology=tuple(keys) or None,
            evicted_whole=_is_evicted_whole(wire.disruption_mode) or None,
            priority_class=wire.priority_class_name or None,
            priority=min(wire.priority, _HIGHEST_USER_PRIORITY) or None,
            never_evicts=wire.preemption_policy == "Never" or None,
            problem=_problem(wire),
        )

    def finish(self, group: PodGroup, metadata: Metadata, spec: object) -> PodGroup:
        # Kubernetes has the members of a PodGroup state the same priority themselves.
        rest = structs.replace(group.spec, priority_class=None, priority=None, never_evicts=None)
        return structs.replace(group, basic=rest == GangSpec())

    def report(self, group: PodGroup, progress: Progress, now: float) -> Report:
        name = (
            "PodGroupScheduled" if self.api_version == _V1ALPHA2 else "PodGroupInitiallyScheduled"
        )
        conditions = conditions_of(group)
        old = next((each for each in conditions if each.get("type") == name), {})
        if old.get("status") == "True":
            return Report({})
        if placed_in(progress) >= max(progress.min_member, 1):
            status, reason, message = "True", "Scheduled", "Its minimum of pods is bound."
        elif cause := progress.cause or progress.problem:
            status, message = "False", cause.message
            reason = "SchedulerError" if cause.reason is Reason.ERROR else "Unschedulable"
        else:
            return Report({})
        since = old.get("lastTransitionTime") if old.get("status") == status else None
        condition = {"type": name, "status": status, "reason": reason, "message": message}
        put_condition(
            conditions, condition | {"lastTransitionTime": since or timestamp(now)}, "type"
        )
        return Report({"conditions": conditions})


def read_scheduling_group(
    pod: Metadata, name: str, membership: Membership | None, settings: GangSpec
) -> SchedulingGroup:
    """`membership` and `settings` are what the pod's labels and annotations say."""
    spec = read_settings(pod).over(_DEFAULTS)
    gang = Membership(Dialect.KUBERNETES, name, spec, needs_pod_group=True)
    return SchedulingGroup(gang, membership, settings)


def _is_evicted_whole(mode: str | dict[str, Any]) -> bool:
    stated = [mode] if isinstance(mode, str) else [k for k, v in mode.items() if v is not None]
    if stated not in ([], ["Pod"], ["single"], ["PodGroup"], ["all"]):
        raise InputError("disruptionMode must be either single or all")
    return stated in (["PodGroup"], ["all"])


def _problem(spec: _Spec) -> Cause | None:
    if spec.parent_composite_pod_group_name:
        return unsupported("a CompositePodGroup (spec.parentCompositePodGroupName of a PodGroup)")
    return unsupported("spec.resourceClaims of a PodGroup") if spec.resource_claims else None
