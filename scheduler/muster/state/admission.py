"""Takes a gang through the job coordinator, and works out how much of it its queue has room for."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import product

from msgspec import Struct, structs

from muster.framework import Change, Demand, Refusal
from muster.framework.accounts import Ceiling, Credit
from muster.framework.config import CoordinatorConfiguration
from muster.framework.coordinator import QueueUnit
from muster.model.catalog import PriorityClass
from muster.model.causes import Cause, Reason
from muster.model.constraints import Shape
from muster.model.pods import Pod
from muster.model.profiles import memory_of, requested_profiles
from muster.model.queues import GPU_MEMORY, GPU_PARTS
from muster.model.quorum import Quorum
from muster.model.resources import GPU, Resources, excess, total
from muster.model.selectors import NodeTerm
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import Hold
from muster.state.members import Stage, stage_of
from muster.state.quorum import Standing

ROOM_IN_QUEUE = Change.POD_RELEASED | Change.QUOTA | Change.NODE_ADDED | Change.NODE_CAPACITY

_USUAL_COORDINATOR = CoordinatorConfiguration()


class Application(Struct, frozen=True):
    """A gang's pending members, as a unit for the coordinator."""

    unit: QueueUnit
    quorum: list[Pod]
    spot: list[Pod]
    reserve: Resources


class Admitted(Struct, frozen=True):
    demand: Demand
    left_out: list[Pod]  # Members above the quorum for which the queue has no room,
    why: Cause | None  # and the cause.


def apply(books: Books, gang: Gang, standing: Standing, now: float) -> Application:
    lead, spec = gang.members.lead, standing.spec
    assert lead is not None, f"gang {gang.key} applies with no live member"
    quorum, spot = _split(gang, standing)
    reserve = to_reserve(gang, standing, now)
    sizes = books.ledger.card_sizes
    cost = sizes.least_for(quorum)
    if reserve:
        announced = excess(reserve, total(pod.requests for pod in quorum))
        cost = total([cost, sizes.least(announced)])
    unit = QueueUnit(
        "Gang",
        gang.key.namespace,
        gang.key.name,
        priority_of(books, gang, standing),
        cost,
        queue=spec.queue,
        preemptible=spec.preemptible is not False,
        may_evict=not lead.never_evicts,
    )
    unit = books.framework.coordinator.place_in_tenant(unit, books.holdings)
    return Application(unit, quorum, spot, reserve)


def credits_for(books: Books, holds: Iterable[Hold]) -> tuple[Credit, ...]:
    charges = books.ledger.accounts.charges
    return tuple((h.pod.queue, charges(h.pod.queue)[h.pod.uid].cost, 1) for h in holds)


def refusal_of(books: Books, unit: QueueUnit, cause: Cause, now: float) -> Refusal:
    """Parks a unit that was not admitted, until quota changes or the fallback tick comes."""
    config = books.framework.coordinator.config
    books.next_tick = books.next_tick or now + config.period_seconds
    # Other plugins may tell apart units that the built-in ones take for the same.
    usual = structs.replace(config, schedule_period=_USUAL_COORDINATOR.schedule_period)
    asks = frozenset(unit.resources.items()), unit.preemptible, unit.may_evict
    alike = usual == _USUAL_COORDINATOR and not unit.credits
    failed = cause.reason is Reason.ERROR
    return Refusal(cause, ROOM_IN_QUEUE, retry=failed, signature=asks if alike else None)


def admit(
    books: Books, gang: Gang, standing: Standing, application: Application, now: float
) -> Admitted:
    """What the cycle may place: the quorum, and as many more members as the queue has room for."""
    unit, sizes, lead = application.unit, books.ledger.card_sizes, gang.members.lead
    assert lead is not None
    ceilings = books.ledger.accounts.ceilings(
        unit.tenant, may_borrow=unit.preemptible, credits=unit.credits
    )
    quorum, spot, why = application.quorum, application.spot, None
    spec, card_gb = standing.spec, (0.0, math.inf)
    if ceilings:
        cost = total(sizes.most(pod.requests) for pod in quorum)
        card_gb = _affordable_cards(quorum, ceilings) if _first_over(ceilings, cost) else card_gb
        for count, pod in enumerate(spot):
            cost = total([cost, sizes.most(pod.requests)])
            if ceiling := _first_over(ceilings, cost):
                spot, why = spot[:count], ceiling.cause(cost)
                break
    if spot:
        above = structs.replace(unit, spot_resources=sizes.least_for(spot))
        status = books.framework.coordinator.filter(above.spot_unit(), books.holdings)
        if not status.is_success:
            spot, why = [], status.as_cause()

    def enrolled(pod: Pod) -> Pod:
        runtime = runtime_of(pod, standing)
        ends = None if runtime is None else now + runtime
        shape = pod.shape if spec.nodes is None else _narrowed(pod.shape, spec.nodes)
        return structs.replace(
            pod, queue=unit.tenant, priority=unit.priority, ends=ends, shape=shape
        )

    demand = Demand(
        gang.key,
        tuple(map(enrolled, (*quorum, *spot))),
        standing.needed,
        enrolled(lead),
        Quorum.of(standing.needed, standing.roles_needed),
        application.reserve,
        started=gang.conduct.started or bool(gang.members.bound),
        cost=unit.resources,
        credits=unit.credits,
        over=tuple(each for each in ceilings if each.excess(unit.resources)),
        card_gb=card_gb,
        preemptible=unit.preemptible,
        required_topology=spec.required_topology or (),
        preferred_topology=spec.preferred_topology or (),
        bound_to=tuple(pod.node for pod in gang.members.bound.values()),
    )
    return Admitted(demand, application.spot[len(spot) :], why)


def priority_of(books: Books, gang: Gang, standing: Standing) -> int:
    named = books.catalog.of(PriorityClass).get(standing.spec.priority_class or "")
    lead = gang.members.lead
    return named.value if named else lead.priority if lead else 0


def runtime_of(pod: Pod, standing: Standing) -> float | None:
    group = standing.pod_group
    promised = (group.spec.max_runtime if group else None) or pod.settings.max_runtime
    return min(filter(None, (promised, pod.deadline_seconds)), default=None)


def to_reserve(gang: Gang, standing: Standing, now: float) -> Resources:
    """The part of `minResources` that no bound member takes, for as long as it may be held."""
    if not standing.spec.min_resources:
        return {}
    if gang.conduct.started and not (gang.record and now < gang.record.at + standing.wait_seconds):
        return {}
    stages = (Stage.BOUND, Stage.SUCCEEDED) if gang.conduct.started else (Stage.BOUND,)
    taken = total(pod.requests for pod in gang.members.all.values() if stage_of(pod) in stages)
    return excess(dict(standing.spec.min_resources), taken)


def _split(gang: Gang, standing: Standing) -> tuple[list[Pod], list[Pod]]:
    """The pending members that make the quorum, and the rest. A running gang grows one by one."""
    if len(gang.members.pending) <= 1:
        return list(gang.members.pending.values()), []
    pods = sorted(gang.members.pending.values(), key=lambda p: (not p.leads, p.created, p.name))
    roles, required, optional = dict(standing.roles_needed), [], []
    for pod in pods:
        if roles.get(pod.role, 0) > 0:
            roles[pod.role] -= 1
            required.append(pod)
        else:
            optional.append(pod)
    more = max(max(standing.needed, 1) - len(required), 0)
    return required + optional[:more], optional[more:]


@lru_cache(maxsize=256)
def _narrowed(shape: Shape, terms: tuple[NodeTerm, ...]) -> Shape:
    """A node must match one of the pod's own terms, and one of its PodGroup's."""
    if shape.required_nodes is not None:
        terms = tuple(
            NodeTerm(a.match_expressions + b.match_expressions, a.match_fields + b.match_fields)
            for a, b in product(shape.required_nodes, terms)
            if NodeTerm() not in (a, b)
        )
    return structs.replace(shape, required_nodes=terms)


def _first_over(ceilings: list[Ceiling], cost: Resources) -> Ceiling | None:
    return next((each for each in ceilings if each.excess(cost)), None)


def _affordable_cards(pods: list[Pod], ceilings: list[Ceiling]) -> tuple[float, float]:
    """A slice costs more of a GPU on a smaller card, and a whole card more memory on a larger."""
    requests = total(pod.requests for pod in pods)
    memory, whole = memory_of(requested_profiles(requests)), requests.get(GPU, 0)
    smallest, biggest = 0.0, math.inf
    for each in ceilings:
        left = each.bound - each.used
        if each.resource == GPU and memory and (left := left - whole * GPU_PARTS) > 0:
            smallest = max(smallest, memory * GPU_PARTS / left)
        elif each.resource == GPU_MEMORY and whole and left > memory:
            biggest = min(biggest, (left - memory) / whole)
    return smallest, biggest
