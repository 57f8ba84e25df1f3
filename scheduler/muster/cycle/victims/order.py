"""The order in which victims are taken: by their queue's standing, and then by their price.

A queue's standing changes with each victim that it loses, so no order can be fixed beforehand.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from muster.cycle.victims.allowances import EvictionAllowance, Standing
from muster.framework.victims import Price, Victim


def givers_of(victims: Iterable[Victim]) -> frozenset[str]:
    """The queues that would lose running work."""
    return frozenset([each.queue for each in victims if not each.leaving])


def standing_of(givers: Iterable[str], allowance: EvictionAllowance) -> Standing:
    """The standing of the queue that can least afford to give."""
    return max(map(allowance.standing, givers), default=()) if allowance.rights else ()


class Candidates:
    """Victims to take one after another. They must be given with the cheapest first."""

    def __init__(
        self, victims: Iterable[Victim], prices: Mapping[Victim, Price], *, by_queue: bool
    ) -> None:
        self._prices = prices
        self._queues: dict[tuple[str, ...], deque[Victim]] = defaultdict(deque)
        for victim in victims:
            self._queues[(victim.queue,) if by_queue and not victim.leaving else ()].append(victim)

    def pop(self, allowance: EvictionAllowance) -> Victim | None:
        queues = self._queues
        if len(queues) > 1:
            key = min(queues, key=lambda q: (standing_of(q, allowance), self._prices[queues[q][0]]))
        elif queues:
            [key] = queues
        else:
            return None
        victim = queues[key].popleft()
        if not queues[key]:
            del queues[key]
        return victim


class Offer(NamedTuple):
    """What it would take to make room for one member on one node."""

    price: Price
    row: int
    givers: frozenset[str] = frozenset()

    def cost(self, allowance: EvictionAllowance) -> tuple[Standing, Price]:
        return standing_of(self.givers, allowance), self.price


class Offers:
    def __init__(self) -> None:
        self._heaps: dict[frozenset[str], list[Offer]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._heaps)

    def push(self, offer: Offer) -> None:
        heapq.heappush(self._heaps[offer.givers], offer)

    def pop(self, allowance: EvictionAllowance) -> Offer:
        standings = {queue: standing_of([queue], allowance) for queue in set().union(*self._heaps)}

        def order(givers: frozenset[str]) -> tuple[Standing, Offer]:
            return max(map(standings.__getitem__, givers), default=()), self._heaps[givers][0]

        givers = min(self._heaps, key=order)
        offer = heapq.heappop(self._heaps[givers])
        if not self._heaps[givers]:
            del self._heaps[givers]
        return offer
