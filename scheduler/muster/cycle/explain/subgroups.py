"""Restates a sub-group's nearest miss in the terms that every refusal is written in."""

from muster.cycle.explain.shortage import NEVER, Shortage
from muster.cycle.placement.nested import Miss
from muster.cycle.placement.problem import Layout, PlacementProblem, Shortfall, Subsets
from muster.cycle.placement.subgroups import TreeSearch
from muster.framework import Cause, NodeRow, Reason, Snapshot, Subset

LACKS_MEMBERS = Cause(Reason.WAITING_FOR_MEMBERS, "Its sub-group lacks members that can be placed.")


def shortfall(problem: PlacementProblem, layout: Layout, miss: Miss) -> Shortfall | None:
    """None for a pod that its satisfied group can do without."""
    group, demand = miss.group, problem.pod_sets[miss.blocked].demand
    if (placed := group.placed(layout.counts)) >= group.needed:
        return None
    return Shortfall(demand, group.path[1:], group.needed, placed, list(group.pod_sets))


def subsets_at(problem: PlacementProblem, miss: Miss) -> Subsets:
    """With the gang confined to where its sub-group came nearest."""
    place, gang = miss.place, problem.pod_sets[miss.blocked].demand.gang
    if not place.rule:
        return problem.subsets
    outer = problem.subsets.get(gang)
    nodes = place.allowed & outer.allowed if outer else place.allowed
    return {**problem.subsets, gang: Subset(nodes, nodes, 0, place.rule, place.name)}


def too_small_domains(problem: PlacementProblem, snapshot: Snapshot, miss: Miss) -> Shortage | None:
    """If the quorum would not fit even on empty nodes."""
    subsets, problem.subsets = problem.subsets, {}
    could_fit = TreeSearch(problem, snapshot, prefers=False).may_fit(NodeRow.capacity)
    problem.subsets = subsets
    if could_fit or not miss.place.name:
        return None
    why = f"even empty, too few domains of {miss.place.rule} are large enough"
    return Shortage(NEVER, f"It can never fit on today's nodes: {why}.")
