"""Finds the places for a gang that come free first, as the pods in them end of their own accord."""

from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from muster.cycle.placement.pod_sets import PodSet
from muster.cycle.placement.problem import PlacementProblem
from muster.cycle.placement.subsets import has_subsets
from muster.cycle.victims.allowances import EvictionAllowance, QuotaDebt
from muster.cycle.victims.search import VictimSearch
from muster.cycle.work import Resumable
from muster.framework import (
    Framework,
    HoldKind,
    Mask,
    NodeRow,
    Nodes,
    SchedulingContext,
    Scope,
    Snapshot,
)
from muster.framework.accounts import Charge
from muster.framework.columns import Rows
from muster.framework.victims import Price, Victim
from muster.model.gangs import GangKey
from muster.model.nodes import Node
from muster.model.pods import Pod

NEVER = 2**53


class Drained(NamedTuple):
    placed: tuple[tuple[Pod, int], ...]  # Each member with its row.
    start: float  # When the pods in those places will all have ended. `NEVER` if one does not say.


class _Wait(NamedTuple):
    """For one member's place on one node. The least is the best."""

    until: float
    pods: int
    row: int
    uids: set[str]


def soonest(
    framework: Framework, problem: PlacementProblem, pool: Mask
) -> Resumable[Drained | None]:
    """Look at the most promising nodes first, and at all of them only if those will not do."""
    context, biggest, now = framework.context, problem.pod_sets[0].requests, framework.context.now
    # Reservations may cover half the nodes, so the ranking looks past them and needs no draft.
    nodes = context.snapshot.without(_unreserved(context)).nodes
    ends = nodes.measure(_last_end)
    shares = [nodes.room(_free_if_unreserved, name) / amount for name, amount in biggest.items()]
    room = np.minimum.reduce(shares)
    ends = np.where(room >= 1, 0, np.where(ends < now, NEVER, ends))
    ranked = np.lexsort((-room.clip(0, 1), ends))
    ranked = ranked[pool[ranked]]
    few = 2 * sum(problem.easiest_quorum()) + 8
    in_subsets = yield from has_subsets(framework, problem)
    shortlists = few < len(ranked) and not (problem.tree and problem.tree.needs_domains)
    for rows in [ranked[:few], ranked] if shortlists and not in_subsets else [ranked]:
        found = None
        if not in_subsets and _takes_a_node_each(problem, Nodes(context.snapshot, rows)):
            found = yield from _node_by_node(problem, displaced_on(context, rows), rows, now)
        if not found:
            snapshot = context.snapshot.without(context.displaceable)
            found = yield from _searched(framework, problem, snapshot, rows)
        if found:
            return found
    return None


def displaced_on(context: SchedulingContext, rows: Iterable[int]) -> Snapshot:
    """A draft in which these rows lack the holds that the gang may displace."""
    snapshot = context.snapshot
    names = {snapshot.row(at).node.name for at in rows} if context.displaceable else ()
    return snapshot.without([each for each in context.displaceable if each[1] in names])


def free_once_drained(row: NodeRow, resource: str) -> int:
    return row.free_without({pod.uid for pod in row.pods if _will_end(pod)}, resource)


def _searched(
    framework: Framework, problem: PlacementProblem, snapshot: Snapshot, rows: Rows
) -> Resumable[Drained | None]:
    """The search for victims, in which a pod that ends later costs more."""
    now, own = framework.context.now, {pod_set.demand.gang for pod_set in problem.pod_sets}
    # Pods that are only waited for are protected by no budget and no guarantee.
    search = VictimSearch(problem, snapshot, EvictionAllowance(framework.context.accounts, None))
    yield from search.consider(
        _as_victim(pod, row.node, now)
        for row in map(snapshot.row, rows.tolist())
        for pod in _waited_for(row, own)
    )
    problem.among = np.zeros(len(snapshot), np.bool_)
    problem.among[rows] = True
    if (eviction := (yield from search.cheapest(framework, QuotaDebt()))) is None:
        return None
    ends = (_end_of(victim.charges[0].pod, now) for victim in eviction.victims)
    return Drained(eviction.layout.draft.placed, max(ends, default=now))


def _takes_a_node_each(problem: PlacementProblem, nodes: Nodes) -> bool:
    """Whether the members are alike, need only resources, and can never share a node."""
    pod_set = problem.pod_sets[0]
    if not problem.greedy_is_optimal or problem.scope > Scope.ROOM:
        return False
    if pod_set.evaluator.pod.shape.device_claims:
        return False
    return problem.fewest <= 1 or bool((pod_set.copies(nodes, NodeRow.capacity) <= 1).all())


def _node_by_node(
    problem: PlacementProblem, snapshot: Snapshot, rows: Rows, now: float
) -> Resumable[Drained | None]:
    """What the search would find, at a tenth of its cost. None if only the search can tell."""
    pod_set, [count] = problem.pod_sets[0], problem.easiest_quorum(at_least=1)
    waits = []
    for at in rows.tolist():
        row = snapshot.row(at)
        if wait := _wait_on(row, at, pod_set, now):
            waits.append(wait)
        yield from problem.work.spend(load=len(row.pods) / 20)
    waits = sorted(waits)[:count]
    draft = snapshot.with_rows({w.row: snapshot.row(w.row).without_pods(w.uids) for w in waits})
    chosen = [each.row for each in waits]
    if len(chosen) < count or not pod_set.evaluator.feasible(draft)[chosen].all():
        return None
    # A member stays on the node that it holds, since a hold that moves wakes other gangs.
    members = {each.pod.uid: each for each in pod_set.members[:count]}
    holders = {at: uid for at in chosen for uid in snapshot.table.rows[at].holds if uid in members}
    staying = {at: members.pop(uid) for at, uid in holders.items()}
    others, placed = iter(members.values()), []
    for at in chosen:
        member = staying.get(at) or next(others)
        if not (cards := member.cards(draft.row(at))):
            return None
        placed.append((member.placed(draft, at, cards[0]), at))
        yield from problem.work.spend(load=0.1)
    return Drained(tuple(placed), max(waits[-1].until, now))


def _wait_on(row: NodeRow, at: int, pod_set: PodSet, now: float) -> _Wait | None:
    lacking = [each for each in pod_set.requests.items() if row.free(each[0]) < each[1]]
    if not lacking:
        return _Wait(0, 0, at, set())

    def suffice(uids: set[str]) -> bool:
        return all(row.free_without(uids, name) >= amount for name, amount in lacking)

    ends = {pod.uid: _end_of(pod, now) for pod in _waited_for(row, [pod_set.demand.gang])}
    if not suffice(gone := set(ends)):
        return None
    for uid in sorted(ends, key=ends.__getitem__)[::-1]:
        if len(gone) > 1 and suffice(fewer := gone - {uid}):
            gone = fewer
    return _Wait(max(map(ends.__getitem__, gone)), len(gone), at, gone)


def _waited_for(row: NodeRow, own: Container[GangKey]) -> list[Pod]:
    return [pod for pod in row.pods if _will_end(pod) and pod.gang_key not in own]


def _as_victim(pod: Pod, node: Node, now: float) -> tuple[Victim, Price]:
    victim = Victim(pod.gang_key, (Charge(pod, node.name, {}),), pod.queue, pod.priority, 0)
    return victim, Price((_end_of(pod, now),), 1)


def _will_end(pod: Pod) -> bool:
    """Other schedulers' pods and DaemonSet pods count as permanent."""
    return bool(pod.queue) and not pod.immune


def _end_of(pod: Pod, now: float) -> float:
    ends = pod.deleted_at or pod.ends
    return ends if ends is not None and ends >= now else NEVER


def _unreserved(context: SchedulingContext) -> list[tuple[Pod, str]]:
    """The displaceable holds that are no reservations."""
    table = context.snapshot.table
    return [
        (pod, node)
        for pod, node in context.displaceable
        if table.rows[table.index[node]].holds[pod.uid].kind is not HoldKind.RESERVATION
    ]


def _reserved(row: NodeRow) -> list[str]:
    return [uid for uid, hold in row.holds.items() if hold.kind is HoldKind.RESERVATION]


def _free_if_unreserved(row: NodeRow, resource: str) -> int:
    return row.free_without(_reserved(row), resource) if row.holds else row.free(resource)


def _last_end(row: NodeRow) -> int:
    reserved = _reserved(row)
    ours = (pod for pod in row.pods if _will_end(pod) and pod.uid not in reserved)
    return max((int(pod.deleted_at or pod.ends or NEVER) for pod in ours), default=NEVER)
