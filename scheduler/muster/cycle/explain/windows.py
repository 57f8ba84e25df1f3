"""Names the maintenance window that keeps a gang's members off nodes that would suit them."""

import math
from typing import NamedTuple

from msgspec import structs

from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.work import Resumable
from muster.framework import Framework, NodeRow, Pod, Reason, Scope, Snapshot
from muster.model.errors import counted
from muster.model.maintenance import describe
from muster.model.nodes import Node


class Closure(NamedTuple):
    reason: Reason
    topic: str
    message: str
    fits_later: bool  # Once the windows are over, empty nodes would hold these members.


def closure(
    framework: Framework, problem: PlacementProblem, snapshot: Snapshot, blocked: int
) -> Resumable[Closure | None]:
    """For the blocked members, or else for others of their gang. None if no window matters."""
    if not snapshot.table.window_starts:
        return None
    needed = problem.essential(problem.sizes)
    others = {each.template: at for at, each in enumerate(problem.pod_sets)}
    for at in dict.fromkeys((blocked, *others.values())):
        pod_set, pod = problem.pod_sets[at], problem.pod_sets[at].evaluator.pod
        exempt = framework.judge(structs.replace(pod, run_seconds=-math.inf, repairs=False))
        places = pod_set.copies(snapshot.nodes, NodeRow.capacity)
        suiting = exempt.feasible(snapshot, Scope.NODE) & (places > 0)
        closed = suiting & ~pod_set.evaluator.feasible(snapshot, Scope.NODE)
        yield from problem.work.spend(1, load=len(snapshot) / 200)
        if nodes := [snapshot.row(row).node for row in closed.nonzero()[0].tolist()]:
            # More nodes would help, unless the same windows would close those too.
            everywhere = len(nodes) == suiting.sum() and (len(others) == 1 or needed[at] > 0)
            futile = everywhere and all(each.windows[0].covers_new_nodes for each in nodes)
            first = min(nodes, key=lambda node: (node.windows[0].end, node.name))
            topic = _sentence(first, pod, framework.context.now)
            more = f" Windows close {counted(len(nodes), 'node')} that would suit it."
            return Closure(
                Reason.WAITING_FOR_MAINTENANCE if futile else Reason.UNSCHEDULABLE,
                topic,
                topic + more * (len(nodes) > 1),
                places[suiting].sum() >= min(problem.fewest, problem.sizes[at]),
            )
    return None


def _sentence(node: Node, pod: Pod, now: float) -> str:
    window = node.windows[0]
    if window.problem:
        return f"Node {node.name} takes no work, as {window.problem}."
    what = f"the {describe(window)}"
    if now >= window.start or pod.repairs:
        return f"Node {node.name} is in {what}."
    if pod.run_seconds:
        return f"On node {node.name}, its declared run time would overrun into {what}."
    return f"It declares no max-runtime, and node {node.name} is too close to {what}."
