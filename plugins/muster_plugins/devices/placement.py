"""Whether a node has devices for a pod's claims on a draft, and which ones the pod gets there."""

from collections import Counter
from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import NamedTuple

from muster.framework import HoldKind, NodeRow, Pod, Snapshot
from muster_plugins.devices.allocator import allocate, shortage
from muster_plugins.devices.claims import NOTHING_TAKEN, ClaimIndex, key_of
from muster_plugins.devices.entries import Allocation, Amounts, Taken
from muster_plugins.devices.grants import (
    Held,
    Want,
    Wants,
    granted,
    held_by,
    reference_to,
    wants_of,
)
from muster_plugins.devices.needs import Shortage
from muster_plugins.devices.prices import Price, amounts_of
from muster_plugins.devices.supply import Supply, reach_of

OVER_QUOTA = "node(s) would give it devices that its queue has no quota for"


class Elsewhere(NamedTuple):
    """What the pods on all nodes have of the devices and claims that are not one node's own."""

    taken: Taken
    claims: Mapping[str, Allocation]


class Refused(NamedTuple):
    reason: str
    error: bool = False


class _Choice(NamedTuple):
    allocation: Allocation
    prices: tuple[Price, ...]
    pays: bool  # No other pod of the claim does.


class Placer:
    def __init__(self, supply: Supply, index: ClaimIndex) -> None:
        self.posed = 0  # The sum of `Needs.posed`, over all that `refusal` has asked.
        self._supply = supply
        self._index = index
        self._latest: tuple[object, int, Elsewhere] | None = None

    def elsewhere(self, draft: Snapshot) -> Elsewhere:
        epoch = self._index.wide_epoch
        if not (self._latest and self._latest[0] is draft.stamps and self._latest[1] == epoch):
            found = frozenset().union(*draft.nodes.group_rows(_cross_node_claims).values())
            wide = ((held.claim, held.allocation) for held, _ in found if held.wide)
            taken = self._index.on_no_row(self._supply.wide).plus(wide)
            claims = {held.claim: held.allocation for held, firm in found if firm}
            self._latest = draft.stamps, epoch, Elsewhere(taken, claims)
        return self._latest[2]

    def refusal(
        self, wants: Wants, row: NodeRow, elsewhere: Elsewhere | None, budget: Amounts = ()
    ) -> Refused | None:
        unallocated = []
        for want in wants.claims:
            if (allocation := _settled(want, row, elsewhere)) is None:
                unallocated.append(want)
            elif not allocation.nodes.matches(row.node):
                return Refused(f"node(s) could not reach the devices that claim {want.name} has")
        needs, inventory = wants.needs(unallocated), reach_of(row.node).inventory
        before = needs.posed
        found = shortage(needs, inventory, self._taken(row, elsewhere))
        self.posed += needs.posed - before
        if found is None:
            return self._over_count(wants, row, elsewhere, budget) if wants.varies else None
        name = unallocated[found.claim].name
        if found.error:
            return Refused(f"claim {name} cannot be allocated: {found.text}", error=True)
        # A figure that changes as devices come free would have every waiting pod told again.
        if always := shortage(needs, inventory, NOTHING_TAKEN):
            name = unallocated[always.claim].name
            return Refused(f"node(s) could not allocate claim {name} ({always.text})")
        return Refused(f"node(s) had too few free devices for claim {name} ({found.key})")

    def candidates(self, pod: Pod) -> list[int]:
        wants = wants_of(pod) or Wants()
        needs = wants.needs(each for each in wants.claims if not each.allocation)
        counts = [0] * sum(len(spec.requests) for spec in needs.specs)
        problems = Counter(needs.on(reach.inventory) for _, reach in self._supply.reaches())
        for problem, nodes in problems.items():
            for at, options in enumerate(() if isinstance(problem, Shortage) else problem.requests):
                counts[at] += nodes * reduce(or_, [each.usable for each in options], 0).bit_count()
        return sorted(counts)

    def choose(self, pod: Pod, row: NodeRow, draft: Snapshot | None) -> Pod | None:
        if (wants := wants_of(pod)) is None:
            return None
        cross_node = wants.cross_node or any(each.shared and not each.paid for each in wants.claims)
        elsewhere = self.elsewhere(draft) if draft is not None and cross_node else None
        taken, index = self._taken(row, elsewhere), self._index
        if (choices := self._choices(wants, row, elsewhere, taken)) is None:
            return None
        if index.leaving:  # Devices that are free now go before those yet to be cleared.
            reach = reach_of(row.node)
            allocated = index.allocated_in(reach.own_pools + reach.wide_pools).items()
            taken = taken.plus(each for each in allocated if each[0] in index.leaving)
            sooner = self._choices(wants, row, elsewhere, taken)
            if sooner is not None and _paid(sooner) == _paid(choices):
                choices = sooner
        held = []
        for want, (allocation, prices, pays) in zip(wants.claims, choices, strict=True):
            reference, wide = reference_to(pod, want), self._supply.is_wide(allocation)
            key, named = key_of(pod, reference), bool(reference.resource_claim_name)
            key = key or f"{pod.uid}/{want.name}"
            own = Held(key, want.spec, allocation, prices, named, wide, bool(want.allocation))
            held.append((own, prices if pays else ()))
        return granted(pod, pod.shape.devices, held)

    def _choices(
        self, wants: Wants, row: NodeRow, elsewhere: Elsewhere | None, taken: Taken
    ) -> list[_Choice] | None:
        settled = [_settled(want, row, elsewhere) for want in wants.claims]
        unallocated = [w for w, found in zip(wants.claims, settled, strict=True) if found is None]
        chosen = allocate(wants.needs(unallocated), reach_of(row.node).inventory, taken)
        if isinstance(chosen, Shortage):
            return None
        fresh, choices = iter(chosen), []
        for want, found in zip(wants.claims, settled, strict=True):
            allocation = found or next(fresh)
            paid = want.paid or (want.shared and _of_others(want.shared, row, elsewhere))
            choices.append(_Choice(allocation, self._supply.bill(allocation), not paid))
        return choices

    def _over_count(
        self, wants: Wants, row: NodeRow, elsewhere: Elsewhere | None, budget: Amounts
    ) -> Refused | None:
        """Free devices may still be counted as taken, as they are by a reservation."""
        choices = self._choices(wants, row, elsewhere, self._taken(row, elsewhere)) or []
        paid = dict(_paid(choices))
        if any(paid.get(name, 0) > most for name, most in budget):
            return Refused(OVER_QUOTA)
        short = (name for name, amount in paid.items() if amount > max(row.free(name), 0))
        return next((Refused(f"Insufficient {name}") for name in short), None)

    def _taken(self, row: NodeRow, elsewhere: Elsewhere | None) -> Taken:
        taken = elsewhere.taken if elsewhere else NOTHING_TAKEN
        for pool in reach_of(row.node).own_pools:
            if (fixed := self._index.fixed_in(pool)) is not NOTHING_TAKEN:
                taken |= fixed
        held = held_by([grant for pod in row.pods for grant in pod.devices])
        return taken.plus([(each.claim, each.allocation) for each in held]) if held else taken


def _paid(choices: list[_Choice]) -> Amounts:
    return amounts_of(price for each in choices if each.pays for price in each.prices)


def _settled(want: Want, row: NodeRow, elsewhere: Elsewhere | None) -> Allocation | None:
    return want.allocation or (_of_others(want.shared, row, elsewhere) if want.shared else None)


def _of_others(key: str, row: NodeRow, elsewhere: Elsewhere | None) -> Allocation | None:
    """The devices that a claim has been given for another of its pods."""
    if elsewhere:
        return elsewhere.claims.get(key)
    found = (held for held, firm in _cross_node_claims(row) if firm and held.claim == key)
    return next((each.allocation for each in found), None)


def _cross_node_claims(row: NodeRow) -> frozenset[tuple[Held, bool]]:
    """The row's claims that matter on other nodes, each with whether it is sure to be written.

    A claim that a waiting gang only holds may never be.
    """
    return frozenset(
        (held, pod.uid not in row.holds or row.holds[pod.uid].kind is HoldKind.BINDING)
        for pod in row.pods
        for held in held_by(pod.devices)
        if held.named or held.wide
    )
