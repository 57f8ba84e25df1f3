"""Keeps members off the nodes of a GPU model once their queue has no more quota for that model.

Admission sees only the models that a pod cannot avoid. For any other pod, the node decides.
"""

from collections.abc import Iterable

from msgspec import Struct, structs

from muster.framework import (
    Cause,
    Depends,
    Framework,
    Mask,
    NodeRow,
    Nodes,
    Pod,
    Reason,
    Refusal,
    SchedulingContext,
    Scope,
    Snapshot,
)
from muster.model.constraints import Shape
from muster.model.costs import cost_on, shape_cost
from muster.model.guarantees import counts_gpus
from muster.model.nodes import Node, product_of
from muster.model.profiles import memory_of, requested_profiles
from muster.model.queues import GPU_PARTS, counts_product, format_quota, is_model
from muster.model.resources import CLAIMED_GPU, GPU, LARGEST_AMOUNT, Resources


class _Counted(Struct, frozen=True):
    """The pods that a bound counts."""

    queues: frozenset[str]
    protected_only: bool
    models: tuple[str, ...]
    inside: bool = True  # Those on these models, or else those on any other.

    def covers(self, product: str) -> bool:
        return any(counts_product(each, product) for each in self.models) == self.inside


class _Bound(Struct, frozen=True):
    counted: _Counted
    left: int  # Before this cycle places or evicts anything.
    reason: str


class ModelQuota:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        framework.add_batch_predicate_fn(self._over_quota, self._depends)

    def name_the_cause(self) -> None:
        """A gang that quota keeps off a free node waits for quota, and not for more nodes.

        This comes after the actions, since the gang may still reserve nodes of other models.
        """
        context, state = self._framework.context, self._framework.cycle_state
        refusal, known = context.refusal, state.get(__name__, {})
        if not (known and refusal and refusal.cause.reason is Reason.UNSCHEDULABLE):
            return
        old = refusal.cause
        if any(each.reason in old.message for bounds in known.values() for each in bounds):
            new = structs.replace(
                refusal, cause=Cause(Reason.WAITING_FOR_QUOTA, old.message, old.topic)
            )
            plan = context.outcome
            assert plan is not None
            context.outcome = new if isinstance(plan, Refusal) else structs.replace(plan, rest=new)

    def _bounds(self, pod: Pod) -> tuple[_Bound, ...]:
        context = self._framework.context
        if not (context.accounts.tree.models and _most_gpus(pod.requests)):
            return ()
        known: dict[object, tuple[_Bound, ...]] = self._framework.cycle_state.setdefault(
            __name__, {}
        )
        if (key := (pod.queue, pod.protected)) not in known:
            known[key] = _within_reach(context, *key)
        return known[key]

    def _depends(self, pod: Pod) -> Depends | None:
        if not (bounds := self._bounds(pod)):
            return None
        return Depends(Scope.CLUSTER, pod.shape.requests, epoch=bounds, summed=True)

    def _over_quota(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        draft, refused = nodes.snapshot, dict[str, Mask]()
        costs = nodes.group(_card_sizes).map(lambda sizes: _gpus_on(pod.shape, sizes))
        for bound in self._bounds(pod):
            covered = nodes.group(product_of).where(bound.counted.covers)
            left = max(bound.left - self._change(bound.counted, draft), 0)
            refused[bound.reason] = covered & (costs > left)
            costs[refused[bound.reason]] = 0  # A node counts for one reason.
        return refused

    def _change(self, counted: _Counted, draft: Snapshot) -> int:
        """What the draft's members take, less what its victims give back."""
        placed = int(draft.nodes.measure(_placed, counted).sum())
        if self._framework.context.reserving:
            return placed
        before = self._framework.context.snapshot.nodes.measure(_running, counted, "before")
        return placed - int(before.sum() - draft.nodes.measure(_running, counted, "draft").sum())


def _within_reach(context: SchedulingContext, queue: str, protected: bool) -> tuple[_Bound, ...]:
    """The bounds on models that this attempt could pass."""
    accounts, demands = context.accounts, context.demands
    # Those of the later gangs of a group count the earlier ones, which are on the draft.
    credits = demands[0].credits
    ceilings = [
        e
        for e in accounts.ceilings(queue, may_borrow=not protected, credits=credits)
        if not e.spares_gpu_pods
    ]
    kept = next((each.kept for each in demands if each.queue == queue), ())
    bounds = []
    for each in ceilings:
        if is_model(each.resource):
            left = each.bound - each.used
            if each.is_limit and left > 0:  # Victims must not pay for what is kept for others.
                used = accounts.used(each.queue, (*credits, *kept)).get(each.resource, 0)
                left = max(each.bound - used, 0)
            kind, amount = "limit" if each.is_limit else "guarantee", format_quota(GPU, each.bound)
            reason = (
                f"node(s) would take queue {each.queue} past its {kind} of {amount} {each.resource}"
            )
            queues = frozenset(accounts.tree.subtree(each.queue))
            bounds.append(
                _Bound(_Counted(queues, not each.is_limit, (each.resource,)), left, reason)
            )
    promised = tuple(
        e.resource for e in ceilings if not e.is_limit and e.bound and counts_gpus(e.resource)
    )
    if promised and all(map(is_model, promised)):
        reason = (
            f"node(s) had no GPU model that queue {queue} is guaranteed, and the pod cannot borrow"
        )
        elsewhere = _Counted(frozenset(), protected_only=True, models=promised, inside=False)
        bounds.append(_Bound(elsewhere, 0, reason))
    most = sum(
        _most_gpus(requests)
        for demand in (demands if bounds else ())
        for requests in (demand.min_resources, *(pod.requests for pod in demand.pods))
    )
    return tuple(each for each in bounds if each.left < most)


def _most_gpus(requests: Resources) -> int:
    """A slice is at most a whole card."""
    cards = requests.get(GPU, 0) + sum(requested_profiles(requests).values())
    return cards * GPU_PARTS + requests.get(CLAIMED_GPU, 0)


def _card_sizes(node: Node) -> frozenset[int]:
    return frozenset(node.card_sizes)


def _gpus_on(shape: Shape, card_sizes: frozenset[int]) -> int:
    """The card is not chosen yet, so a slice is priced on the smallest that holds it."""
    memory = memory_of(requested_profiles(dict(shape.requests)))
    smallest = min((size for size in card_sizes if size >= memory), default=None)
    return min(shape_cost(shape, smallest).get(GPU, 0), LARGEST_AMOUNT)


def _running(row: NodeRow, counted: _Counted, _cache: str) -> int:
    """Each of two snapshots has a cache, or they would keep replacing each other's rows."""
    return _gpus(row, counted, (pod for pod in row.assigned if pod.node))


def _placed(row: NodeRow, counted: _Counted) -> int:
    return _gpus(row, counted, (pod for pod in row.assigned if not pod.node))


def _gpus(row: NodeRow, counted: _Counted, pods: Iterable[Pod]) -> int:
    if not counted.covers(row.node.product):
        return 0
    ours = (p for p in pods if p.queue in counted.queues and p.protected >= counted.protected_only)
    return min(sum(cost_on(pod, row.node).get(GPU, 0) for pod in ours), LARGEST_AMOUNT)
