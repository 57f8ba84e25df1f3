"""The least and the most that pods can cost in quota, before their cards are known."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from muster.model.constraints import Shape
from muster.model.costs import cost_on, shape_cost, with_models
from muster.model.nodes import PRODUCT_LABEL, Node
from muster.model.pods import Pod
from muster.model.profiles import memory_of, requested_profiles
from muster.model.queues import counts_product, quota_cost
from muster.model.resources import (
    CLAIMED_GPU,
    GPU,
    Resources,
    add_to,
    largest,
    times,
    total,
    whole_gpus,
)


class _Product(NamedTuple):
    label: str | None  # What a selector sees.
    name: str


class Costs:
    """Knows the kinds of card in the cluster, which bound the cost of a pod that has no node."""

    def __init__(self) -> None:
        self._sliced: Counter[int] = Counter()
        self._all: Counter[int] = Counter()
        self._products: Counter[_Product] = Counter()
        self._models: tuple[str, ...] = ()

    @property
    def kinds_of_card(self) -> object:
        """All that the least and the most costs depend on, of the nodes."""
        products = frozenset(self._products if self._models else ())
        return frozenset(self._sliced), frozenset(self._all), products

    def name_models(self, models: frozenset[str]) -> None:
        """A cost has only the models that some Queue names."""
        self._models = tuple(sorted(models))

    def count(self, node: Node, sign: int) -> None:
        sizes = set(node.card_sizes or ([0] if whole_gpus(node.allocatable) else []))
        for tally in (self._all, self._sliced) if node.cards else (self._all,):
            tally.update(dict.fromkeys(sizes, sign))
            tally += Counter()  # Drops the sizes that are gone.
        if sizes:
            add_to(
                self._products, {_Product(node.labels.get(PRODUCT_LABEL), node.product): 1}, sign
            )

    def on(self, pod: Pod, node: Node | None) -> Resources:
        if node is None:  # A missing node may come back, so its pods must not count for nothing.
            return self.most(pod.requests)
        return cost_on(pod, node, self._models)

    def least(self, requests: Resources, pods: Sequence[Pod] = ()) -> Resources:
        """`pods` are those that make the requests, if they are known."""
        shapes = {pod.shape for pod in pods} or {Shape(())} if self._models else set()
        return with_models(quota_cost(requests, self._cheapest(requests)), self._certain(shapes))

    def least_for(self, pods: Sequence[Pod]) -> Resources:
        if pods and all(pod.shape is pods[0].shape for pod in pods):
            cost = shape_cost(pods[0].shape, self._cheapest(pods[0].requests))
            own = times(with_models(cost, self._certain([pods[0].shape])), len(pods))
            return total([own, self.of_shared_claims(pods[:1])]) if pods[0].shape.devices else own
        return total([*(self.least(p.requests, [p]) for p in pods), self.of_shared_claims(pods)])

    def of_shared_claims(self, pods: Iterable[Pod]) -> Resources:
        """Each claim that these pods share with others, and that nobody pays for yet, once."""
        claims = {each: p for p in pods if p.shape.devices for each in p.shape.devices.shared}
        return total(self.least(dict(amounts), [pod]) for (_, amounts), pod in claims.items())

    def most(self, requests: Resources) -> Resources:
        return with_models(self._dearest(requests), self._models)

    def most_for(self, pod: Pod) -> Resources:
        """With only the models that the pod cannot avoid. Placement keeps it within the others."""
        needs = pod.shape.devices
        requests = largest([pod.requests, dict(needs.most)]) if needs else pod.requests
        return with_models(self._dearest(requests), self._certain([pod.shape]))

    def _dearest(self, requests: Resources) -> Resources:
        if GPU in requests or CLAIMED_GPU in requests:
            return quota_cost(requests, max(self._all, default=None))
        memory = memory_of(requested_profiles(requests))
        smallest = min((size for size in self._sliced if size >= memory), default=None)
        return largest(quota_cost(requests, size) for size in (smallest, self._cheapest(requests)))

    def _cheapest(self, requests: Resources) -> int | None:
        whole = GPU in requests or CLAIMED_GPU in requests
        return min(self._all, default=None) if whole else max(self._sliced, default=None)

    def _certain(self, shapes: Iterable[Shape]) -> list[str]:
        """The models that pods of these shapes draw on, whichever nodes they get."""
        if not self._models:
            return []
        known = frozenset(self._products)
        names = {name for shape in shapes for name in _selectable(shape, known)}
        return [m for m in self._models if names and all(counts_product(m, name) for name in names)]


@lru_cache(maxsize=1024)
def _selectable(shape: Shape, known: frozenset[_Product]) -> frozenset[str]:
    """The products that a pod's rules on the label allow, even those that no node has yet."""
    names: set[str] = set()
    terms = [term.match_expressions for term in shape.required_nodes or () if term.can_match]
    for term in terms or [()]:
        rules = [
            each for each in shape.node_selector.requirements + term if each.key == PRODUCT_LABEL
        ]
        listed = (_Product(v, v) for each in rules if each.operator == "In" for v in each.values)
        names.update(
            product.name
            for product in (*known, *listed)
            if all(each.accepts(product.label) for each in rules)
        )
    if shape.devices and shape.devices.products and GPU not in dict(shape.requests):
        # A node with no name for its GPUs may have any. Labels have dashes for spaces.
        return frozenset(
            product
            for product in shape.devices.products
            if any(not name or counts_product(f"@{name}", product) for name in names)
        )
    return frozenset(names)
