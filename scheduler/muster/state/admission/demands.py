"""Turns an admitted gang into its `Demand`: the quorum, and the members that its queue can add."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import chain, product

from msgspec import Struct, structs

from muster.framework import Ceiling, Demand, QueueUnit, Status
from muster.model.causes import Cause
from muster.model.constraints import Shape
from muster.model.pods import Pod
from muster.model.profiles import memory_of, requested_profiles
from muster.model.queues import GPU_MEMORY, GPU_PARTS
from muster.model.resources import GPU, Resources, total, whole_gpus
from muster.model.selectors import NodeTerm
from muster.state.admission.units import Request
from muster.state.gangs.gang import Gang
from muster.state.gangs.status import GangStatus
from muster.state.queue.order import Workload
from muster.state.quota.ledger import QuotaLedger


class Admitted(Struct, frozen=True):
    status: GangStatus
    workload: Workload
    demand: Demand
    left_out: list[Pod]  # Members above the quorum that lack quota, or the rest of a sub-group.
    left_out_cause: Cause | None
    surge: int = 0  # As in `Placement`.


def admit(
    gang: Gang,
    status: GangStatus,
    request: Request,
    workload: Workload,
    behind_others: QueueUnit,
    quota: QuotaLedger,
    ask: Callable[[QueueUnit], Status],
) -> Admitted:
    """`behind_others` is the workload's unit with others' quota counted. `ask` runs the filters."""
    unit, costs, lead = workload.unit, quota.costs, gang.members.lead
    assert lead is not None
    quorum, steps, why = request.quorum, request.spot, None
    over: list[Ceiling] = []
    card_gb = 0.0, math.inf
    borrows = unit.preemptible
    if ceilings := quota.ceilings(unit.tenant, may_borrow=borrows, credits=unit.credits):
        over = [each for each in ceilings if each.excess(unit.resources)]
        cost = total([*map(costs.most_for, quorum), costs.of_shared_claims(chain(quorum, *steps))])
        if any(each.excess(cost) for each in ceilings):
            card_gb = _affordable_cards(quorum, unit.resources, ceilings)
        ceilings = quota.ceilings(unit.tenant, may_borrow=borrows, credits=behind_others.credits)
        for count, step in enumerate(steps):
            cost = total([cost, *map(costs.most_for, step)])
            if ceiling := next((each for each in ceilings if each.excess(cost)), None):
                steps, why = steps[:count], ceiling.cause(cost)
                break
    if spot := [*chain(*steps)]:
        above = structs.replace(behind_others, spot_resources=costs.least_for(spot))
        if why_not := ask(above.spot_unit()).as_cause():
            steps, spot, why = (), [], why_not
    spec, group = status.spec, status.pod_group

    needed = request.to_place.root.missing({})
    bound = tuple(gang.members.bound.values())
    repairs = bool(needed and bound)

    def as_planned(pod: Pod) -> Pod:
        runtime = pod.runtime(group.spec if group else None)
        return structs.replace(
            pod,
            queue=unit.tenant,
            priority=unit.priority,
            protected=not unit.preemptible,
            never_evicts=pod.never_evicts or bool(spec.never_evicts),
            ends=None if runtime is None or pod.expected else quota.now + runtime,
            run_seconds=runtime,
            repairs=repairs,
            shape=pod.shape if spec.nodes is None else narrowed(pod.shape, spec.nodes),
        )

    pods = tuple(map(as_planned, (*quorum, *spot)))
    demand = Demand(
        gang.key,
        pods,
        needed,
        pods[0] if quorum and quorum[0] is lead else as_planned(lead),
        request.to_place,
        request.min_resources,
        started=bool(bound) or gang.started,
        cost=unit.resources,
        credits=unit.credits,
        kept=behind_others.credits[len(unit.credits) :],
        over=tuple(over),
        card_gb=card_gb,
        preemptible=unit.preemptible,
        required_topology=spec.required_topology or (),
        preferred_topology=spec.preferred_topology or (),
        bound_to=tuple([pod.node for pod in bound]),
        bound=bound,
    )
    left_out = [*chain(*request.spot[len(steps) :]), *request.incomplete]
    return Admitted(status, workload, demand, left_out, why or request.incomplete_cause)


@lru_cache(maxsize=256)
def narrowed(shape: Shape, terms: tuple[NodeTerm, ...]) -> Shape:
    """A node must match one of the pod's own terms, and one of its PodGroup's."""
    if shape.required_nodes is not None:
        terms = tuple(
            NodeTerm(a.match_expressions + b.match_expressions, a.match_fields + b.match_fields)
            for a, b in product(shape.required_nodes, terms)
            if NodeTerm() not in (a, b)
        )
    return structs.replace(shape, required_nodes=terms)


def _affordable_cards(
    pods: list[Pod], least: Resources, ceilings: list[Ceiling]
) -> tuple[float, float]:
    """A slice costs more of a GPU on a smaller card, and a whole card more memory on a larger."""
    requests = total(pod.requests for pod in pods)
    memory, whole = memory_of(requested_profiles(requests)), whole_gpus(requests)
    smallest, biggest = 0.0, math.inf
    for each in ceilings:
        # Over a limit, evictions free what the cheapest cards cost.
        left: float = max(each.bound - each.used, least.get(each.resource, 0))
        # Each pod's share of a card is rounded down.
        if each.resource == GPU and memory and (left := left - whole * GPU_PARTS) > 0:
            smallest = max(smallest, memory * GPU_PARTS / (left + len(pods)))
        elif each.resource == GPU_MEMORY and whole and left > memory:
            biggest = min(biggest, (left - memory) / whole)
    return smallest, biggest
