"""Describes a gang, a suspended Job or a PodGroup as a unit, which is what the coordinator sees."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct, structs

from muster.framework import QueueUnit
from muster.model.catalog import Job, PriorityClass, Template
from muster.model.causes import Cause, Reason
from muster.model.errors import quoted
from muster.model.gangs import GangSpec, PodGroup
from muster.model.pods import Pod
from muster.model.quorum import Quorum
from muster.model.quotas import PRIORITY_SCOPE, Footprint, scopes_of, usage_of
from muster.model.ranks import rank_of
from muster.model.resources import PODS, Resources, excess, times, total
from muster.state.admission import stages
from muster.state.gangs.gang import Gang
from muster.state.gangs.members import Stage, stage_of
from muster.state.gangs.readiness import why_short
from muster.state.gangs.status import GangStatus, count_members
from muster.state.quota.costs import Costs


class Request(Struct, frozen=True):
    """What a gang asks for."""

    unit: QueueUnit
    quorum: list[Pod]  # With the stand-ins for later stages, if their room is to be found too.
    to_place: Quorum
    min_resources: Resources
    spot: Sequence[list[Pod]] = ()  # Its other pending members, in the steps by which it can grow.
    incomplete: Sequence[Pod] = ()  # Those whose sub-groups lack members.
    incomplete_cause: Cause | None = None


def of_gang(gang: Gang, status: GangStatus, costs: Costs, now: float) -> Request:
    lead, to_place = gang.members.lead, status.to_place
    assert lead is not None, f"gang {gang.key} has no live member"
    quorum = list(gang.members.pending.values())
    rest: list[Pod] = []
    spot: list[list[Pod]] = []
    if len(quorum) > 1:
        quorum.sort(key=_by_rank if to_place.by_subgroup else _by_age)
        quorum, rest = to_place.split(quorum)
        spot = to_place.increments(quorum, rest)
        if spot and not quorum:  # A gang that has its quorum grows one step at a time.
            quorum = spot.pop(0)
    incomplete: list[Pod] = []
    cause = None
    if rest and to_place.by_subgroup:
        whole = {pod.uid for step in (quorum, *spot) for pod in step}
        if incomplete := [pod for pod in rest if pod.uid not in whole]:
            counts = count_members(gang, to_place, Stage.PENDING)
            cause = why_short(gang, to_place, counts, to_place.path(incomplete[0]))
    if stand_ins := status.expected and stages.required(gang, status):
        quorum, to_place = [*quorum, *stand_ins], status.with_expected
    cost, announced = costs.least_for(quorum), unclaimed_min_resources(gang, status, now)
    if announced:
        cost = total([cost, costs.least(excess(announced, total(p.requests for p in quorum)))])
    unit = QueueUnit(
        "Gang",
        gang.key.namespace,
        gang.key.name,
        status.priority,
        cost,
        queue=status.spec.queue,
        preemptible=status.preemptible,
        may_evict=not (lead.never_evicts or status.spec.never_evicts),
    )
    return Request(unit, quorum, to_place, announced, spot, incomplete, cause)


def _by_age(pod: Pod) -> tuple[object, ...]:
    return not pod.leads, pod.created, pod.name


def _by_rank(pod: Pod) -> tuple[object, ...]:
    return not pod.leads, rank_of(pod) or (), pod.created, pod.name


def unclaimed_min_resources(gang: Gang, status: GangStatus, now: float) -> Resources:
    """The part of `minResources` that no bound member takes, for as long as it may be held."""
    if not status.spec.min_resources:
        return {}
    if gang.started and not (gang.record and now < gang.record.at + status.wait_seconds):
        return {}
    stages = (Stage.BOUND, Stage.SUCCEEDED) if gang.started else (Stage.BOUND,)
    taken = total(pod.requests for pod in gang.members.all.values() if stage_of(pod) in stages)
    return excess(dict(status.spec.min_resources), taken)


def of_job(
    job: Job,
    spec: GangSpec,
    classes: Mapping[str, PriorityClass],
    costs: Costs,
    amend: Callable[[Pod], Pod],
) -> tuple[QueueUnit, Cause | None]:
    """`spec` is the settings that its pods will have. `amend` adds what their claims ask for."""
    assert job.workload is not None, f"Job {job.key} is not queued"
    workload = job.workload
    queue = spec.queue or workload.queue or None
    unit = QueueUnit("Job", job.namespace, job.key.partition("/")[2], 0, {}, queue=queue)
    if isinstance(template := workload.template, Cause):
        return unit, template
    count = workload.expected
    pod_sets = workload.pod_sets or ((template, min(spec.min_member or count, count), count),)
    for name in (each.priority_class for each, _, _ in pod_sets):
        if name and name not in classes:  # The API server would refuse its pods.
            return unit, Cause(Reason.INVALID, f"PriorityClass {quoted(name)} does not exist.")

    def priority_of(template: Template) -> int:
        chosen = class_named(template.priority_class, classes)
        return chosen.value if chosen else 0

    def cost(template: Template) -> Resources:
        pod = amend(template.pod)
        return costs.least(pod.requests, [pod])

    def usage(template: Template) -> Resources:
        return usage_of(template.pod.shape.kubernetes_requests, template.limits)

    lead = max((each for each, _, _ in pod_sets), key=priority_of)
    chosen = class_named(lead.priority_class, classes)
    scopes = dict(lead.scopes) | ({PRIORITY_SCOPE: chosen.key} if chosen else {})
    quorum = [(each, needed) for each, needed, _ in pod_sets]
    spot = [(each, count - needed) for each, needed, count in pod_sets]
    shared = costs.of_shared_claims(amend(each.pod) for each, n in quorum if n)
    return structs.replace(
        unit,
        priority=priority_of(lead),
        resources=total([shared, *(times(cost(each), n) for each, n in quorum)]),
        spot_resources=total(times(cost(each), n) for each, n in spot),
        preemptible=spec.preemptible is not False,
        may_evict=not (lead.pod.never_evicts or (chosen and chosen.never_evicts)),
        footprint=Footprint(total(times(usage(e), n) for e, n in quorum), tuple(scopes.items())),
        spot_usage=total(times(usage(each), n) for each, n in spot),
    ), None


def of_pod_group(
    group: PodGroup, classes: Mapping[str, PriorityClass], costs: Costs
) -> tuple[QueueUnit, Cause | None]:
    spec = group.spec
    chosen = class_named(spec.priority_class or "", classes)
    requests = {PODS: max(spec.min_member or 0, 1), **dict(spec.min_resources or ())}
    scopes = scopes_of(
        requests, chosen.key if chosen else "", terminating=False, cross_namespace=False
    )
    return QueueUnit(
        "PodGroup",
        group.key.namespace,
        group.key.name,
        chosen.value if chosen else 0,
        costs.least(requests),
        queue=spec.queue,
        preemptible=spec.preemptible is not False,
        may_evict=not (chosen and chosen.never_evicts),
        footprint=Footprint(usage_of(requests, dict(group.min_limits)), scopes),
    ), spec.problem


def class_named(name: str, classes: Mapping[str, PriorityClass]) -> PriorityClass | None:
    """The PriorityClass of that name, or else the default one."""
    defaults = (each for each in classes.values() if each.is_default)
    return classes.get(name) or min(defaults, key=lambda each: each.value, default=None)
