"""Placeholders: room for the members that `minResources` announces but that do not exist yet.

Those members' shapes are unknown, so the room may be split in any way. Room is taken where the
gang's leading member may run if possible, and on the roomiest nodes, where big members fit.
"""

from collections import defaultdict

import numpy as np

from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.work import Resumable
from muster.framework import Demand, Framework, Scope, Snapshot
from muster.framework.columns import Rows
from muster.framework.holds import Placeholder
from muster.model.causes import Cause, Reason
from muster.model.gpus import takes_cards
from muster.model.nodes import Node
from muster.model.resources import Resources, excess, format_amount, total


def place_placeholders(
    framework: Framework, problem: PlacementProblem, draft: Snapshot
) -> Resumable[tuple[Placeholder, ...] | Cause]:
    """A gang that has started takes what it can get. Any other needs all of it."""
    placeholders = []
    placed = defaultdict(list)
    for pod, _ in draft.placed:
        placed[pod.gang_key].append(pod.requests)
    for demand in framework.context.demands:
        wanted = excess(demand.min_resources, total(placed[demand.gang]))
        if not wanted:
            continue
        order = _best_nodes(framework, demand, wanted, draft)
        if subset := problem.subsets.get(demand.gang):
            order = order[subset.allowed[order]]
        for resource, left in wanted.items():
            for row in order[draft.nodes.free(resource)[order] > 0].tolist():
                while left and (piece := _piece(framework, demand, draft, row, resource, left)):
                    placeholders.append(piece)
                    draft = draft.with_pod(piece.stand_in(demand.lead), row)
                    left -= piece.amount
                    yield from problem.work.spend(load=1)
                if not left:
                    break
            if left and not demand.started:
                return _shortage(demand, resource, wanted[resource], wanted[resource] - left)
    return tuple(placeholders)


def _best_nodes(framework: Framework, demand: Demand, wanted: Resources, draft: Snapshot) -> Rows:
    nodes = draft.nodes
    coverage = np.minimum.reduce([np.clip(nodes.free(k) / v, 0, 1) for k, v in wanted.items()])
    permitted = framework.judge(demand.lead).feasible(draft, within=Scope.NODE)
    order = np.lexsort((-coverage, ~permitted, coverage == 0))
    closed = nodes.group(_cordoned).among([True]) | nodes.out_by(framework.overrun(demand.lead))
    return order[~closed[order]]


def _piece(
    framework: Framework, demand: Demand, draft: Snapshot, at: int, resource: str, wanted: int
) -> Placeholder | None:
    """As much as one node has, or for slices, one card, within the quota for its GPU model."""
    row = draft.row(at)
    amount = min(wanted, row.free(resource))
    if amount > 0 and not takes_cards(resource):
        return Placeholder(demand.gang, row.node.name, resource, amount)
    for fewer in range(amount, 0, -1):
        for cards in row.cards.options({resource: fewer})[:1] if row.cards else [()]:
            piece = Placeholder(demand.gang, row.node.name, resource, fewer, cards)
            if not framework.context.accounts.tree.models or framework.judge(
                piece.stand_in(demand.lead)
            ).passes_sums(draft, at):
                return piece
    return None


def _shortage(demand: Demand, resource: str, wanted: int, found: int) -> Cause:
    return Cause(
        Reason.UNSCHEDULABLE,
        f"The minResources of gang {demand.gang} needs {format_amount(resource, wanted)} "
        f"{resource} beyond what its present members take, and only "
        f"{format_amount(resource, found)} is free.",
        topic=f"minResources {resource}",
    )


def _cordoned(node: Node) -> bool:
    return node.cordoned
