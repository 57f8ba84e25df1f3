"""Why members found no place, from the same predicates and the same draft that refused them."""

from collections import Counter
from collections.abc import Hashable

from msgspec import structs

from muster.cycle.explain.shortage import diagnose
from muster.cycle.placement.problem import Layout, PlacementProblem, Quota
from muster.framework import Framework, Refusal, Scope, Snapshot, Subset
from muster.framework.evaluator import PodEvaluator
from muster.model.causes import Cause, Reason
from muster.model.errors import quoted
from muster.model.gangs import Dialect

_NOT_OFFERED = "node(s) were not among those that a plugin chose for its gang"


def explain(
    framework: Framework, problem: PlacementProblem, layout: Layout, *, gave_up: bool = False
) -> Refusal:
    """Explain what `layout` leaves out, and say which changes could alter that."""
    quota = problem.unmet(layout.counts)
    stuck = [at for at, size in enumerate(problem.sizes) if layout.counts[at] < size]
    if quota is not None and quota.filled(problem.sizes) < quota.count:
        stuck = []  # No amount of room would make up for the rejected members.
    if not stuck:
        return framework.refusal(problem.rejected[0][1])

    reasons: dict[int, Counter[str]] = {}
    for at in stuck:
        reasons[at], plugins = _refusals(problem, problem.next_member(layout, at), layout.draft)
        framework.predicate_failed_fns |= plugins
    if len(problem.pod_sets) > 1 or problem.scope > Scope.ROW:
        # With other nodes open to the members that were placed, the rest might have fitted.
        for pod_set in problem.pod_sets:
            framework.predicate_failed_fns |= _refusals(problem, pod_set.evaluator, layout.draft)[1]
            framework.predicate_failed_fns |= pod_set.evaluator.load_sensitive_plugins()

    blocked = next((at for at in stuck if quota is not None and at in quota.pod_sets), stuck[0])
    message = _nodes_message(len(layout.draft), reasons[blocked])
    topic = sorted(reasons[blocked])
    if quota is not None and quota.demand.gang.dialect is not Dialect.NONE:
        pod = problem.next_member(layout, blocked).pod
        need = _gang_message(quota, layout, problem.confinement.get(quota.demand.gang), gave_up)
        message = f"{need} For the next, {pod.name}: {message}"
        topic += ["gave up" if gave_up else "quorum", quota.role]
    if not gave_up and (shortage := diagnose(problem, layout, blocked, quota)):
        message = f"{message} {shortage.message}"
        topic.append(shortage.topic)
    cause = Cause(Reason.UNSCHEDULABLE, message, topic=f"nodes: {', '.join(topic)}")
    refusal = framework.refusal(cause)
    return structs.replace(
        refusal,
        found=sum(layout.counts),
        back_off=refusal.back_off or gave_up,
        signature=_signature(framework, problem),
    )


def _refusals(
    problem: PlacementProblem, evaluator: PodEvaluator, draft: Snapshot
) -> tuple[Counter[str], set[str]]:
    subset = problem.confinement.get(evaluator.pod.gang_key)
    rows = draft.nodes.rows if subset is None else subset.nodes.nonzero()[0]
    reasons, plugins = evaluator.refusals(draft, rows)
    if subset is not None and len(rows) < len(draft):
        where = f"were outside its {subset.rule}" if subset.name else f"had no {subset.rule}"
        reasons[f"node(s) {where}" if subset.rule else _NOT_OFFERED] = len(draft) - len(rows)
    return reasons, plugins


def _nodes_message(node_count: int, reasons: Counter[str]) -> str:
    """In kube-scheduler's words, which people and their tools know."""
    if not node_count:
        return "no nodes available to schedule pods."
    counted = sorted(f"{count} {reason}" for reason, count in reasons.items())
    return f"0/{node_count} nodes are available: {', '.join(counted)}."


def _gang_message(quota: Quota, layout: Layout, subset: Subset | None, gave_up: bool) -> str:
    more = "more " if quota.demand.started else ""
    members = "member" if quota.count == 1 else "members"
    role = f" in the role {quota.role}" if quota.role else ""
    need = f"Gang {quota.demand.gang} needs {quota.count} {more}{members}{role}"
    placed, where = quota.filled(layout.counts), ""
    if subset and subset.rule:
        need += f" in one {subset.rule}"
        where = f" in {quoted(subset.name)}" if subset.name else ""
    if gave_up:
        return (
            f"{need}, and the search for places ran out of budget; they may fit in some way "
            f"that it did not reach. The first try placed {placed}."
        )
    return f"{need}, and room was found for {placed}{where}."


def _signature(framework: Framework, problem: PlacementProblem) -> Hashable:
    confined = bool(problem.confinement)
    if problem.rejected or problem.scope > Scope.ROW or (confined and not framework.by_template):
        return None
    demands = framework.context.demands if confined else ()
    places = tuple((d.required_topology, d.preferred_topology, d.bound_to) for d in demands)
    pod_sets = tuple(
        (pod_set.evaluator.signature, len(pod_set.members)) for pod_set in problem.pod_sets
    )
    return pod_sets, places, tuple((quota.pod_sets, quota.count) for quota in problem.quotas)
