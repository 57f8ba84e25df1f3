"""Calls to plugins' functions, each with the check of its result.

They run inside the guard, so that a wrong result is blamed on its plugin.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from msgspec import structs

from muster.framework.accounts import Accounts
from muster.framework.hooks import (
    DomainFn,
    NodeSubsetFn,
    SimulatedCreationFn,
    SimulatedStartFn,
    VictimPriceFn,
)
from muster.framework.plans import Demand
from muster.framework.results import check_cause
from muster.framework.snapshot import Groups, Nodes
from muster.framework.steps import checked_objects
from muster.framework.subsets import Room, Subset
from muster.framework.victims import Price, Victim
from muster.model.catalog import Entry
from muster.model.causes import Cause
from muster.model.nodes import Node
from muster.model.pods import Pod


def sort_key(fn: Callable[..., tuple[float, ...]], *arguments: object) -> tuple[float, ...]:
    return tuple(map(float, fn(*arguments)))


def price(fn: VictimPriceFn, victim: Victim, accounts: Accounts) -> Price:
    tier, amount = fn(victim, accounts)
    return Price(tuple(map(float, tier)), float(amount))


def domains(fn: DomainFn, nodes: Nodes, key: str) -> Groups | None:
    groups = fn(nodes, key)
    if groups is not None and groups.codes.shape != nodes.rows.shape:
        raise TypeError("domains must have one code for each node")
    return groups


def offered_subsets(fn: NodeSubsetFn, demand: Demand, room: Room) -> Iterator[Subset] | None:
    offers = fn(demand, room)
    if offers is None:
        return None
    offers, nowhere = iter(offers), np.zeros(len(room.nodes), np.bool_)
    return chain([next(offers, None) or Subset(nowhere, nowhere)], offers)


def next_subset(offers: Iterator[Subset], outer: Subset | None, size: int) -> Subset | None:
    subset = next(offers, None)
    if subset is None:
        return None
    if any(m.shape != (size,) or m.dtype != np.bool_ for m in (subset.nodes, subset.allowed)):
        raise TypeError("a subset's masks must have one boolean for each node")
    outer = outer or structs.replace(subset, rank=0)
    allowed, named = subset.allowed & outer.allowed, outer if outer.rule else subset
    nodes = subset.nodes & outer.nodes & allowed
    return Subset(nodes, allowed, subset.rank + outer.rank, named.rule, named.name)


def ask(fn: Callable[..., Cause | None], *arguments: object) -> Cause | None:
    cause = fn(*arguments)
    if cause is not None:
        check_cause(cause)
    return cause


def created_manifests(fn: SimulatedCreationFn, pod: dict[str, Any]) -> list[dict[str, Any]]:
    manifests = msgspec.convert(list(fn(pod)), list[dict[str, Any]])
    if not all(
        isinstance(each.get(key), str) for each in manifests for key in ("apiVersion", "kind")
    ):
        raise TypeError("a manifest must have an apiVersion and a kind")
    return manifests


def started_objects(
    fn: SimulatedStartFn, objects: Sequence[Entry | Node | Pod]
) -> list[Entry | Node]:
    return checked_objects(fn(objects))
