"""Room for the members that a gang's `minResources` promises but that do not exist yet.

Their shapes are unknown, so the room may be split over nodes in any way. It is taken where the
gang's leading member may run if possible, and on the roomiest nodes, where big members fit.
"""

import numpy as np

from muster.framework import Demand, Framework, Scope, Snapshot
from muster.framework.plans import Reservation
from muster.model.causes import Cause, Reason
from muster.model.nodes import Node
from muster.model.resources import Resources, excess, format_amount, total


def reserve(
    framework: Framework, demands: tuple[Demand, ...], draft: Snapshot
) -> list[Reservation] | Cause:
    """A gang that has started takes what it can get. Any other needs all of it."""
    reservations: list[Reservation] = []
    placed = draft.placed
    for demand in demands:
        own = total(pod.requests for pod, _ in placed if pod.gang_key == demand.gang)
        wanted = excess(demand.reserve, own)
        if not wanted:
            continue
        shares = _share_out(framework, demand, wanted, draft)
        found = total(shares.values())
        if not demand.started and (short := excess(wanted, found)):
            return _shortage(demand, min(short), wanted, found)
        for row, share in shares.items():
            reservations.append(Reservation(demand.gang, draft.row(row).node.name, share))
            draft = draft.with_pod(reservations[-1].placeholder(), row)
    return reservations


def _share_out(
    framework: Framework, demand: Demand, wanted: Resources, draft: Snapshot
) -> dict[int, dict[str, int]]:
    nodes = draft.nodes
    schedulable = nodes.group(_cordoned).among([False])
    free = {name: np.clip(nodes.free(name), 0, wanted[name]) * schedulable for name in wanted}
    coverage = np.minimum.reduce([free[name] / wanted[name] for name in wanted])
    permitted = framework.judge(demand.lead).feasible(draft, within=Scope.NODE)
    order = np.lexsort((-coverage, ~permitted, coverage == 0))
    shares: dict[int, dict[str, int]] = {}
    for name, left in wanted.items():
        for row in order[free[name][order] > 0].tolist():
            shares.setdefault(row, {})[name] = min(left, int(free[name][row]))
            left -= shares[row][name]
            if not left:
                break
    return shares


def _shortage(demand: Demand, resource: str, wanted: Resources, found: Resources) -> Cause:
    needed, free = (format_amount(resource, each.get(resource, 0)) for each in (wanted, found))
    return Cause(
        Reason.UNSCHEDULABLE,
        f"The minResources of gang {demand.gang} needs {needed} {resource} beyond what its "
        f"present members take, and only {free} is free.",
        topic=f"minResources {resource}",
    )


def _cordoned(node: Node) -> bool:
    return node.cordoned
