"""Works out a node's floors: the least that the search can quote for room there for one pod.

A floor ignores all rules on who may evict whom, so it serves every queue. It counts on one thing
that the search does: all leaving pods come first, and running ones only for what is still lacking.
"""

from collections.abc import Iterable, Mapping, Sequence
from operator import add, ge, sub
from typing import NamedTuple, TypeAlias

from muster.framework import NodeRow
from muster.framework.victims import FREE, NO_QUEUE, Need, Price, Victim, price_of_all
from muster.model.gpus import takes_cards
from muster.model.resources import Resources

_MOST_SETS = 100  # With victims of more different sizes, the floor is the cheapest victim's price.

_Amounts: TypeAlias = tuple[int, ...]  # Of the resources that the node lacks.


class _Part(NamedTuple):
    price: Price
    freed: _Amounts
    queue: str


class _Set(NamedTuple):
    amount: float
    prices: tuple[Price, ...]


def floors_of(
    row: NodeRow, need: Need, victims: Mapping[Victim, tuple[Price, Resources]]
) -> dict[str, Price]:
    """By queue, as in `Floors`. Each victim comes with its price, and what it frees on the node."""
    summed = ((k, v) for k, v in need.requests if not (row.cards and takes_cards(k)))
    short = {name: lack for name, amount in summed if (lack := amount - row.free(name)) > 0}
    lacking, only_room = tuple(short.values()), need.only_room and row.cards is None
    leaving, running = list[_Part](), list[_Part]()
    for victim, (price, freed) in victims.items():
        part = _Part(price, tuple([freed.get(name, 0) for name in short]), victim.queue)
        (leaving if victim.leaving else running).append(part)
    enough = lacking
    for part in leaving if only_room else ():
        enough = tuple(map(sub, enough, part.freed))
    waits = _sets(sorted(leaving), lacking, lacking, NO_QUEUE)
    floors = {}
    for queue in {part.queue for part in running} | ({NO_QUEUE} if leaving else set()):
        parts = sorted(running) if queue else []
        evictions = _sets(parts, lacking, enough, queue, at_least_one=not only_room)
        if waits is None or evictions is None:
            floors[queue] = min((p.price for p in parts if p.queue == queue), default=FREE)
        elif costs := [
            price_of_all((*waited, *evicted))
            for by_eviction, evicted in evictions
            for by_waiting, waited in waits
            if all(map(ge, map(add, by_eviction, by_waiting), lacking))
        ]:
            floors[queue] = min(costs)
    return floors


def _sets(
    parts: Sequence[_Part],
    lacking: _Amounts,
    enough: _Amounts,
    queue: str,
    *,
    at_least_one: bool = False,
) -> Iterable[tuple[_Amounts, tuple[Price, ...]]] | None:
    """The cheapest set for each tier and each amount freed, of those that have a part of `queue`.

    A set that frees `enough` takes no more parts, unless it must have `at_least_one` of the queue.
    """
    sets = {((0,) * len(lacking), not queue, FREE.tier): _Set(0.0, ())}
    for price, frees, owner in parts:
        for (freed, gives, _), (amount, prices) in list(sets.items()):
            if not all(map(ge, freed, enough)) or (at_least_one and not gives):
                more = tuple(map(min, map(add, freed, frees), lacking))
                key = more, gives or owner == queue, price.tier
                if key not in sets or amount + price.amount < sets[key].amount:
                    sets[key] = _Set(amount + price.amount, (*prices, price))
        if len(sets) > _MOST_SETS:
            return None
    return [(freed, each.prices) for (freed, gives, _), each in sets.items() if gives]
