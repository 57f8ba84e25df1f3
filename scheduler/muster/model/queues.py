"""Queues, their tree, and what a pod costs in the units that they are written in."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache
from itertools import filterfalse

from msgspec import Struct

from muster.model.budgets import Budget
from muster.model.catalog import Entry
from muster.model.errors import quoted
from muster.model.limits import QUEUE_DEPTH
from muster.model.profiles import memory_of, requested_profiles
from muster.model.provisioning import ProvisioningClass
from muster.model.resources import (
    CLAIMED,
    CLAIMED_GPU,
    GPU,
    Resources,
    format_amount,
    is_claimed,
    largest,
    total,
    whole_gpus,
)
from muster.model.resources import GPU_PARTS as GPU_PARTS

DEFAULT_QUEUE = "default"
GPU_MEMORY = "muster.dev/gpu-memory"  # In gb.
ANY_NAMESPACE = "*"


class Front(Struct, frozen=True):
    """What an admin has moved to the front of a queue."""

    namespace: str
    name: str
    created_before: float = math.inf  # So that later work of the same name does not inherit it.

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def names(self, namespace: str, name: str, created: float) -> bool:
        return (namespace, name) == (self.namespace, self.name) and created < self.created_before


class Queue(Entry, frozen=True):
    parent: str = ""
    guarantee: Resources = {}
    limit: Resources = {}  # Here a zero is a limit too.
    weight: float = 1.0
    namespaces: tuple[str, ...] = ()  # With none listed, any may use it.
    problem: str = ""  # What is wrong with its spec.
    takes_fair_share: bool = False  # `reclaim: FairShare`.
    movable: bool = False  # Work within its guarantee may be moved for other queues.
    provisioning: ProvisioningClass | None = None
    front: Front | None = None
    repair_seconds: float | None = None  # The default `repair-timeout`. Infinity is `never`.
    budget: Budget | None = None


_BUILT_IN = {DEFAULT_QUEUE: Queue(DEFAULT_QUEUE)}


class Subtree(list[str]):
    """The names of a queue and of all those below it."""

    def __init__(self, top: str, names: Iterable[str]) -> None:
        super().__init__(names)
        self.top = top


class QueueTree:
    """It never changes once it is made."""

    def __init__(self, queues: Mapping[str, Queue]) -> None:
        self.queues: dict[str, Queue] = {}
        self.depth = 1
        self.fronts: dict[str, Front] = {}
        self.budgets: dict[str, Budget] = {}
        self.budgeted: set[str] = set()
        self.has_limits = self.any_takes_fair_share = False
        self.guaranteed = frozenset[str]()  # The resources that any queue is guaranteed.
        self.models = frozenset[str]()
        self._paths: dict[str, tuple[Queue, ...]] = {}
        self._problems: dict[str, str] = {}
        self._missing: set[str] = set()  # Named as a parent.
        self._subtrees: dict[str, Subtree] = {}
        self._assigned: dict[str, str] = {}
        self._guarantees: dict[str, Resources] = {}
        self._of_children: dict[str, Resources] = {}  # The sum of their guarantees.
        self._add({**_BUILT_IN, **queues})

    def additions(self, queues: Mapping[str, Queue]) -> dict[str, Queue] | None:
        """Those of these that are new. None if any that the tree has is changed or affected."""
        every = {**_BUILT_IN, **queues}
        added = {name: every.pop(name) for name in [*filterfalse(self.queues.__contains__, every)]}
        return added if every == self.queues and self._missing.isdisjoint(added) else None

    def with_queues(self, additions: Mapping[str, Queue]) -> "QueueTree":
        tree = copy(self)
        vars(tree).update({name: copy(table) for name, table in vars(self).items()})
        tree._add(additions)
        return tree

    def path(self, name: str) -> tuple[Queue, ...]:
        """A queue and then its ancestors. Empty if it is missing or broken."""
        return self._paths.get(name, ())

    def root(self, name: str) -> str:
        """The top-level queue above a queue. No quota is shared across two of those."""
        path = self._paths.get(name)
        return path[-1].key if path else name

    def subtree(self, name: str) -> Sequence[str]:
        return self._subtrees.get(name, (name,))

    def guarantee(self, name: str) -> Resources:
        """A queue is guaranteed at least what its children are."""
        return self._guarantees.get(name, {})

    def provisioning(self, name: str) -> ProvisioningClass | None:
        """How a queue's gangs ask for nodes: as it says, or else its nearest ancestor."""
        return next((each.provisioning for each in self.path(name) if each.provisioning), None)

    def assigned(self, namespace: str) -> str:
        """Where pods that name no queue go: the deepest one that lists their namespace."""
        return self._assigned.get(namespace, DEFAULT_QUEUE)

    def queue_for(self, named: str | None, namespace: str) -> str:
        """Naming `default` is naming none, or any pod could escape its namespace's limit."""
        if named == DEFAULT_QUEUE and namespace not in self.queues[DEFAULT_QUEUE].namespaces:
            named = None
        return named or self.assigned(namespace)

    def admits(self, name: str, namespace: str) -> bool:
        """False only for a queue that exists, and lists other namespaces but not this one."""
        allowed = self.queues[name].namespaces if name in self.queues else ()
        return not allowed or namespace in allowed or ANY_NAMESPACE in allowed

    def problem(self, name: str, namespace: str | None = None) -> str | None:
        """Why a queue cannot be used, at all or from one namespace."""
        if name not in self.queues:
            return f"Queue {quoted(name)} does not exist."
        if name in self._problems:
            return f"Queue {name} cannot be used: {self._problems[name]}."
        if namespace and not self.admits(name, namespace):
            return f"Queue {name} may not be used from the namespace {namespace}."
        return None

    def _add(self, queues: Mapping[str, Queue]) -> None:
        self.queues |= queues
        below: dict[str, list[str]] = defaultdict(list)  # The new queues, by each one's ancestors.
        for name, queue in queues.items():
            self._climb(name)
            for ancestor in self.path(name):
                below[ancestor.key].append(name)
                if ancestor.budget:
                    self.budgeted.add(name)
            for namespace in queue.namespaces:
                rival = self._assigned.get(namespace, name)
                self._assigned[namespace] = min(name, rival, key=self._deepest_first)
            if queue.front:
                self.fronts[name] = queue.front
            self.depth = max(self.depth, len(self.path(name)))
            self.has_limits |= bool(queue.limit)
            self.any_takes_fair_share |= queue.takes_fair_share
            self.models = self.models.union(filter(is_model, (*queue.guarantee, *queue.limit)))
        for name in sorted(below, key=self._deepest_first):
            queue, before = self.queues[name], self.guarantee(name)
            self._subtrees[name] = Subtree(name, [*self._subtrees.get(name, ()), *below[name]])
            self._guarantees[name] = largest([queue.guarantee, self._of_children.get(name, {})])
            more = {k: v - before.get(k, 0) for k, v in self._guarantees[name].items()}
            self._of_children[queue.parent] = total([self._of_children.get(queue.parent, {}), more])
            if queue.budget:
                self.budgets[name] = queue.budget
        self.guaranteed = frozenset(self._of_children.get("", ()))

    def _deepest_first(self, name: str) -> tuple[int, str]:
        return -len(self.path(name)), name

    def _climb(self, name: str) -> None:
        path: dict[str, Queue] = {}
        step = name
        while step:
            queue = self.queues.get(step)
            if step in path:
                problem = f"its parents form a cycle ({' > '.join([*path, step])})"
            elif len(path) >= QUEUE_DEPTH.most:
                problem = f"its branch of the tree has {QUEUE_DEPTH.complaint}"
            elif queue is None:
                problem = f"its ancestor {quoted(step)} does not exist"
                self._missing.add(step)
            elif queue.problem:
                problem = f"the spec of {step} is invalid: {queue.problem}"
            else:
                path[step], step = queue, queue.parent
                continue
            self._problems[name] = problem
            return
        self._paths[name] = tuple(path.values())


def is_model(resource: str) -> bool:
    """Whether a resource of quota counts the GPUs of one model, as `nvidia.com/gpu@H100` does."""
    return resource.startswith(f"{GPU}@")


def is_in_gpu_parts(resource: str) -> bool:
    return resource == GPU or is_model(resource)


@lru_cache(maxsize=1024)
def counts_product(resource: str, product: str) -> bool:
    """Whether such a resource's model is whole words of a product's name, in any case."""
    model, name = (
        " ".join(re.findall(r"[^\W_]+", text.lower()))
        for text in (resource.partition("@")[2], product)
    )
    return bool(model) and f" {model} " in f" {name} "


def quota_cost(requests: Resources, card_gb: float | None) -> Resources:
    """What a pod counts for on cards of this size. What an unknown size would decide is free."""
    whole, memory = whole_gpus(requests), memory_of(requested_profiles(requests))
    parts = requests.get(GPU, 0) * GPU_PARTS + requests.get(CLAIMED_GPU, 0)
    requests = as_counted(requests)
    if not whole and not memory:
        return requests
    share = int(memory * GPU_PARTS // card_gb) if card_gb else 0
    gpus = {GPU: parts + share, GPU_MEMORY: memory + round(whole * (card_gb or 0))}
    return {name: amount for name, amount in {**requests, **gpus}.items() if amount}


def as_counted(amounts: Resources) -> Resources:
    """With claimed devices under the names that Queues use. GPUs are left to the caller."""
    if not any(map(is_claimed, amounts)):
        return amounts
    return total({k.removesuffix(CLAIMED): v} for k, v in amounts.items() if k != CLAIMED_GPU)


def format_quota(resource: str, amount: int) -> str:
    if is_in_gpu_parts(resource):
        return f"{amount / GPU_PARTS:.3f}".rstrip("0").rstrip(".")
    return format_amount(resource, amount)
