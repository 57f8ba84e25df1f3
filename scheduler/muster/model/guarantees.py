"""The levels of the queue tree at which work is guaranteed, and what is within a guarantee."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from muster.model.queues import GPU_MEMORY, Queue, QueueTree, is_model
from muster.model.resources import CPU, GPU, Resources, excess, total


@lru_cache(maxsize=1024)
def counts_gpus(resource: str) -> bool:
    return resource in (GPU, GPU_MEMORY) or is_model(resource)


class Level(Struct, frozen=True, eq=False):
    """A queue with all below it, or only the own pods of a queue that has children."""

    queues: frozenset[str]
    subtree: Sequence[str]  # The same, as `QueueTree` gives them.
    guarantee: Resources
    weight: float
    inherited: frozenset[str]  # What is guaranteed only since some child is.
    needs_gpu_guarantee: bool  # Some queue has one, so no other guarantee covers a GPU.

    def beyond(self, running: Resources, cost: Resources) -> dict[str, int]:
        """By how much a cost, on top of the running use, passes each guarantee that it draws on.

        An amount of zero or less is within that guarantee.
        """
        bounds = {name: amount for name, amount in self.guarantee.items() if cost.get(name)}
        if not (cost.get(GPU) and self.inherited):
            return self._beyond(bounds, running, cost)
        # What one child states of CPUs or of a model must not narrow another child's GPUs.
        bounds = {k: v for k, v in bounds.items() if counts_gpus(k) or k not in self.inherited}
        any_model = {k: v for k, v in bounds.items() if not (is_model(k) and k in self.inherited)}
        beyond = self._beyond(bounds, running, cost)
        if is_within(beyond) or GPU not in any_model:
            return beyond
        return self._beyond(any_model, running, cost)

    def _beyond(
        self, bounds: dict[str, int], running: Resources, cost: Resources
    ) -> dict[str, int]:
        by_model = sum([cost[name] for name in bounds if is_model(name)])
        if by_model and by_model >= cost[GPU]:
            bounds = {k: v for k, v in bounds.items() if k not in (GPU, GPU_MEMORY)}
        elif self.needs_gpu_guarantee and cost.get(GPU) and GPU_MEMORY not in bounds:
            bounds.setdefault(GPU, 0)
        beyond = {name: running.get(name, 0) + cost[name] - bounds[name] for name in bounds}
        if GPU in beyond:  # A model's guarantee comes on top of that of plain GPUs.
            beyond[GPU] -= by_model
            for name in filter(is_model, self.guarantee):
                used = running.get(name, 0)
                beyond[GPU] -= min(used, self.guarantee[name]) if name in self.inherited else used
        return beyond


def is_within(beyond: Resources) -> bool:
    return bool(beyond) and max(beyond.values()) <= 0


def borrowed_shares(
    tree: QueueTree, guarantee: Resources, used: Resources, over_budget: Resources
) -> dict[str, float]:
    """How much of the GPUs in use is above a guarantee or over budget, from 0 to 1.

    Each model that the guarantee names has a share of its own, and `GPU` has that of the rest.
    Where no queue is guaranteed any GPUs, none are borrowed.
    """
    if not (used.get(GPU) and any(map(counts_gpus, tree.guaranteed))):
        return {}
    models = [name for name in guarantee if is_model(name)]
    amounts, in_budget = (
        {**each, GPU: each.get(GPU, 0) - sum(each.get(name, 0) for name in models)}
        for each in (used, excess(used, over_budget))
    )
    shares = {
        name: 1 - max(min(guarantee.get(name, 0), in_budget.get(name, 0)), 0) / amounts[name]
        for name in (*models, GPU, GPU_MEMORY)
        if amounts.get(name, 0) > 0
    }
    by_memory = shares.pop(GPU_MEMORY, 0.0)
    if GPU in shares and guarantee.get(GPU_MEMORY):
        shares[GPU] = max(by_memory, shares[GPU]) if guarantee.get(GPU) else by_memory
    return shares


def borrowed(
    tree: QueueTree, guarantee: Resources, used: Resources, over_budget: Resources
) -> Resources:
    """What is above a guarantee or over budget, of each resource that any queue is guaranteed."""
    shares = borrowed_shares(tree, guarantee, used, over_budget)
    models = {name: used[name] for name in shares if name != GPU}
    amounts = {**models, GPU: used.get(GPU, 0) - sum(models.values())}
    gpus = round(sum(share * amounts[name] for name, share in shares.items()))
    above = {**total([over_budget, excess(excess(used, over_budget), guarantee)]), GPU: gpus}
    return {name: amount for name, amount in above.items() if amount and name in tree.guaranteed}


class Claim(Struct, frozen=True):
    """A gang's right to borrowed work of one other queue."""

    taker: Level  # The top of the gang's own branch.
    givers: tuple[Level, ...]  # The other queue's branch, from the queue up.
    # For a claim by fair share: the least that the giver must keep of the contested resource.
    floor: float | None = None


def contested(cost: Resources) -> str:
    """The resource in which queues are compared for a gang of this cost."""
    return GPU if cost.get(GPU) else CPU


class Levels:
    def __init__(self, tree: QueueTree) -> None:
        self._tree = tree
        self._needs_gpu_guarantee = any(map(counts_gpus, tree.guaranteed))
        self._whole: dict[str, Level] = {}
        self._of: dict[str, tuple[Level, ...]] = {}

    def of(self, name: str) -> tuple[Level, ...]:
        """The levels that a queue's own pods are in, from the narrowest to the top of the tree."""
        if name not in self._of:
            whole = tuple(map(self.whole, [each.key for each in self._tree.path(name)] or [name]))
            self._of[name] = (*self._own_pods(name), *whole)
        return self._of[name]

    def parting(self, ours: str, theirs: str) -> Claim:
        """Queues are compared where their branches part, as above that nobody gains or loses."""
        own, other = self.of(ours), self.of(theirs)
        if own[-1] is not other[-1]:  # They part at the top.
            return Claim(own[-1], other)
        taker = [level for level in own if level not in other][-1]
        return Claim(taker, tuple([level for level in other if level not in own]))

    def takes_fair_share(self, name: str) -> bool:
        return any(queue.takes_fair_share for queue in self._tree.path(name))

    def whole(self, name: str) -> Level:
        if name not in self._whole:
            tree = self._tree
            queue = tree.queues.get(name, Queue(name))
            guarantee = tree.guarantee(name) or total([queue.guarantee])
            inherited = frozenset(guarantee.keys() - queue.guarantee.keys())
            self._whole[name] = self._level(tree.subtree(name), guarantee, queue.weight, inherited)
        return self._whole[name]

    def _own_pods(self, name: str) -> Iterator[Level]:
        tree = self._tree
        below = [each for each in tree.subtree(name) if each != name]
        if below:
            children = (tree.guarantee(each) for each in below if tree.queues[each].parent == name)
            yield self._level([name], excess(tree.guarantee(name), total(children)), 1.0)

    def _level(
        self,
        queues: Sequence[str],
        guarantee: Resources,
        weight: float,
        inherited: frozenset[str] = frozenset(),
    ) -> Level:
        stated = {name: amount for name, amount in guarantee.items() if amount}
        return Level(
            frozenset(queues), queues, stated, weight, inherited, self._needs_gpu_guarantee
        )
