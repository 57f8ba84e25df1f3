"""Why members found no place, from the same predicates and the same draft that refused them."""

from collections import Counter
from collections.abc import Hashable

from msgspec import structs

from muster.cycle.explain.shortage import NEVER, Lack
from muster.cycle.explain.subgroups import LACKS_MEMBERS, shortfall, subsets_at, too_small_domains
from muster.cycle.explain.windows import closure
from muster.cycle.placement.apart import never_apart
from muster.cycle.placement.nested import Miss, nearest
from muster.cycle.placement.problem import Layout, PlacementProblem, Shortfall
from muster.cycle.placement.scorecard import confiners, scorecard_of
from muster.cycle.work import Resumable
from muster.framework import Change, Framework, Refusal, Scope, Snapshot, Subset
from muster.framework.evaluator import PodEvaluator
from muster.model.causes import Cause, Reason
from muster.model.errors import quoted
from muster.model.gangs import Dialect
from muster.model.quorum import LEADERS

NO_ROOM = Cause(Reason.UNSCHEDULABLE, "No places were found.")
_NOT_OFFERED = "node(s) were not among those that a plugin chose for its gang"


def explain(
    framework: Framework,
    problem: PlacementProblem,
    snapshot: Snapshot,
    layout: Layout,
    *,
    gave_up: bool = False,
) -> Resumable[Refusal]:
    """Explain what `layout` leaves out on `snapshot`, and say which changes could alter that."""
    if problem.rejected and (
        layout.counts == problem.sizes or not problem.meets_quorum(problem.sizes)
    ):  # No amount of room would make up for the rejected members.
        return structs.replace(framework.refusal(problem.rejected[0][1]), unfit=True)

    subsets, miss = problem.subsets, None
    if problem.tree:
        found = sum(layout.counts)
        layout, miss = yield from nearest(problem, layout)
        if miss is None:
            cause = problem.rejected[0][1] if problem.rejected else LACKS_MEMBERS
            return structs.replace(framework.refusal(cause), unfit=True, found=found)
        blocked, short = miss.blocked, shortfall(problem, layout, miss)
        problem.subsets = subsets_at(problem, miss)
    else:
        # A lack of leaders is worth naming only if the gang has enough members otherwise.
        short = min(problem.shortfalls(layout.counts), key=_lacks_leaders, default=None)
        candidates = (*(short.pod_sets if short else ()), *range(len(problem.sizes)))
        blocked = next(at for at in candidates if layout.counts[at] < problem.sizes[at])
    member = problem.next_member(layout, blocked)
    reasons, plugins, outside = _refusals(problem, member, layout.draft)
    framework.predicate_failed_fns.update(plugins)
    if scorecard := scorecard_of(framework):
        alike = len(problem.alike(problem.pod_sets[blocked].template))
        removed = Counter({confiners(framework): outside}) + plugins
        scorecard.refused(member.pod, alike, len(layout.draft), removed)

    message, topic = _nodes_message(len(layout.draft), reasons), sorted(reasons)
    if short and short.demand.gang.dialect is not Dialect.NONE:
        need = _gang_message(short, problem.subsets.get(short.demand.gang), gave_up, miss)
        message = f"{need} For the next, {member.pod.name}: {message}"
        topic += ["gave up" if gave_up else "quorum", "/".join(short.path)]
    lack = Lack(problem, layout, blocked, short)
    shortage = None if gave_up else (yield from lack.diagnose())
    # With no nodes at all, no other gang would fare better.
    may_pass = gave_up or not len(snapshot) or lack.is_passing
    if miss and not (shortage and shortage.topic == NEVER):
        never = too_small_domains(problem, snapshot, miss)
        shortage, may_pass = never or shortage, may_pass or lack.of_resources
    problem.subsets = subsets
    reason = Reason.UNSCHEDULABLE
    if closed := (yield from closure(framework, problem, snapshot, blocked)):
        message = f"{message} {closed.message}"
        topic.append(closed.topic)
        if closed.fits_later:
            reason = closed.reason
            shortage = None if shortage and shortage.topic == NEVER else shortage
    if shortage:
        message = f"{message} {shortage.message}"
        topic.append(shortage.topic)
    cause = Cause(reason, message, topic=f"nodes: {', '.join(topic)}")
    # Elsewhere, or with other places for the other members, other plugins may be in the way.
    alone = len(problem.pod_sets) == 1 and problem.scope <= Scope.ROW and not (subsets or miss)
    wake_on = yield from wake_hints(framework, problem, snapshot, any_load=not alone)
    refusal = framework.refusal(cause)
    return structs.replace(
        refusal,
        wake_on=wake_on,
        found=sum(layout.counts),
        unfit=NEVER in topic or not may_pass,
        lacks=problem.lacks(snapshot) if miss or problem.scope > Scope.ROW else 0,
        back_off=refusal.back_off or gave_up,
        signature=_signature(framework, problem),
    )


def wake_hints(
    framework: Framework,
    problem: PlacementProblem,
    snapshot: Snapshot | None = None,
    *,
    any_load: bool = True,
) -> Resumable[Change]:
    """Every change that could open a node, in any subset, to any member.

    With `any_load`, that covers each predicate that other pods on the nodes could make refuse.
    While `snapshot` lacks the resources or the domains for a quorum, their places do not matter.
    """
    for pod_set in problem.templates.values():
        evaluator = pod_set.evaluator
        framework.predicate_failed_fns |= evaluator.node_refusers(framework.context.snapshot)
        if any_load:
            framework.predicate_failed_fns |= evaluator.load_sensitive_plugins()
        yield from problem.work.spend(load=0.2)
    wake_on = framework.refusal(NO_ROOM).wake_on | Change.NODE_ADDED
    if snapshot is not None and (
        (problem.scope > Scope.ROW and problem.lacks(snapshot)) or never_apart(problem, snapshot)
    ):
        return wake_on & ~(Change.POD_PLACED | Change.POD_CHANGED) | Change.POD_RELEASED
    return wake_on


def _lacks_leaders(short: Shortfall) -> bool:
    return short.path[-1:] == (LEADERS,)


def _refusals(
    problem: PlacementProblem, evaluator: PodEvaluator, draft: Snapshot
) -> tuple[Counter[str], Counter[str], int]:
    """The nodes refused for each reason, by each plugin's predicates, and by the gang's subset."""
    subset = problem.subsets.get(evaluator.pod.gang_key)
    rows = draft.nodes.rows if subset is None else subset.nodes.nonzero()[0]
    reasons, plugins = evaluator.refusals(draft, rows)
    if subset is not None and len(rows) < len(draft):
        where = f"were outside its {subset.rule}" if subset.name else f"had no {subset.rule}"
        reasons[f"node(s) {where}" if subset.rule else _NOT_OFFERED] = len(draft) - len(rows)
    return reasons, plugins, len(draft) - len(rows)


def _nodes_message(node_count: int, reasons: Counter[str]) -> str:
    """In kube-scheduler's words, which people and their tools know."""
    if not node_count:
        return "no nodes available to schedule pods."
    counted = sorted(f"{count} {reason}" for reason, count in reasons.items())
    return f"0/{node_count} nodes are available: {', '.join(counted)}."


def _gang_message(short: Shortfall, subset: Subset | None, gave_up: bool, miss: Miss | None) -> str:
    path = short.path[: -1 if _lacks_leaders(short) else None]
    nested = bool(miss and path and short.demand.quorum.by_subgroup)
    started = len(miss.group.bound) > 0 if miss and nested else short.demand.started
    more, kind = "more " * started, "leading member" if _lacks_leaders(short) else "member"
    plural = "" if short.minimum == 1 else "s"
    need = f"Gang {short.demand.gang} needs {short.minimum} {more}{kind}{plural}"
    if nested:
        need += f" of the sub-group {quoted('/'.join(path))}"
    elif path and path[0]:
        need += f" in the role {path[0]}"
    placed, where, others = short.placed, "", ""
    if subset and subset.rule:
        need += f" in one {subset.rule}"
        where = f" in {quoted(subset.name)}" if subset.name else ""
    if miss and nested and miss.group.footprint.home is not None:
        where += ", where its other members are"
    if miss and nested and miss.siblings[1] > 1:
        others = " There is room for {} of the {} sub-groups that are needed.".format(
            *miss.siblings
        )
    if gave_up:
        return (
            f"{need}, and the search for places ran out of budget; they may fit in some way "
            f"that it did not reach. The first try placed {placed}."
        )
    return f"{need}, and room was found for {placed}{where}.{others}"


def _signature(framework: Framework, problem: PlacementProblem) -> Hashable:
    """None unless a change on one node can alter only how many members fit on that node."""
    if problem.rejected or problem.reach > Scope.ROW:
        return None
    demands = framework.context.demands if problem.subsets else ()
    places = tuple((d.required_topology, d.preferred_topology, d.bound_to) for d in demands)
    # Topology compares domains by their free resources. Any other plugin might read anything.
    by_topology = len(framework.subset_fns) == 1 and all(any(each[:2]) for each in places)
    if places and not (by_topology and framework.by_template and problem.scope <= Scope.ROOM):
        return None
    if problem.tree and problem.scope > Scope.ROOM:
        return None
    pod_sets = tuple((each.evaluator.signature, len(each.members)) for each in problem.pod_sets)
    return pod_sets, places, problem.quorum_signature()
