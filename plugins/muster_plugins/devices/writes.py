"""Decides what is written to claims, and owns the writes that the watch has not shown yet.

A device is written to a claim only while no other claim has it, and no write that could still land
would give it to one. That holds even once the plan behind such a write has been abandoned.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from muster.framework import BindContext, Catalog, Cause, Pod, Reason, Step
from muster_plugins.devices.claims import NOTHING_TAKEN, ClaimIndex, key_of
from muster_plugins.devices.entries import (
    FINALIZER,
    Allocation,
    Consumer,
    DeviceClass,
    PoolId,
    ResourceClaim,
    Taken,
)
from muster_plugins.devices.grants import Held, Wants, held_by, wants_of
from muster_plugins.devices.pools import Inventory, members
from muster_plugins.devices.steps import ReleaseClaim, ReserveClaim
from muster_plugins.devices.supply import Supply, pools_of, reach_of

MOST_CONSUMERS = 256  # The API's limit on `reservedFor`.

# A write that the watch never shows has failed, or was never sent. It is waited for this long from
# when it is first in the way, and at most until any plan would have ended.
_PATIENCE_SECONDS, _LONGEST_SECONDS = 30.0, 660.0

_UNCLEARED = Cause(
    Reason.WAITING_FOR_DEVICES, "Its devices are held until the claims that had them are cleared."
)
_UNCONFIRMED = Cause(
    Reason.WAITING_FOR_DEVICES,
    "Its devices are held until an earlier write, which gives them to another claim, has failed.",
)
_IN_TURN = Cause(Reason.WAITING_FOR_DEVICES, "Its place is held while a shared claim is updated.")


@dataclass(slots=True, eq=False)
class _Unseen:
    step: ReserveClaim
    pods: frozenset[str]
    awaits_finalizer: bool
    expires: float


class Writes:
    def __init__(self, catalog: Catalog, supply: Supply, index: ClaimIndex) -> None:
        self.releasing: set[str] = set()  # Until the claim's next version.
        self._catalog = catalog
        self._claims = catalog.of(ResourceClaim)
        self._supply = supply
        self._index = index
        self._unseen: dict[str, list[_Unseen]] = {}
        self._unseen_in: dict[PoolId, set[_Unseen]] = {}

    def put_claim(self, key: str, claim: ResourceClaim | None) -> None:
        """Any new version follows a write or makes it fail, except that of its own finalizer."""
        self.releasing.discard(key)
        for each in list(self._unseen.get(key, ())):
            halfway = claim and FINALIZER in claim.finalizers and not claim.allocation
            if claim and halfway and each.awaits_finalizer and claim.uid == each.step.uid:
                each.awaits_finalizer = False
            else:
                self._forget(each)

    def prepare(self, contexts: Collection[BindContext], now: float) -> Cause | Sequence[Step]:
        users: dict[str, tuple[Held, str, list[Pod]]] = {}
        for context in contexts:
            for held in held_by(context.pod.devices):
                users.setdefault(held.claim, (held, context.node, []))[2].append(context.pod)
        steps, waiting = list[tuple[ReserveClaim, list[Pod]]](), None
        for held, node, pods in users.values():
            result = self._reserve(held, node, pods, now)
            if isinstance(result, ReserveClaim):
                steps.append((result, pods))
            elif result and result.reason is Reason.ERROR:
                return result
            else:
                waiting = waiting or result
        for step, pods in () if waiting else steps:
            uids = frozenset([pod.uid for pod in pods])
            unseen = _Unseen(step, uids, step.adds_finalizer, now + _LONGEST_SECONDS)
            for each in list(self._unseen.get(step.claim, ())):
                if each.step == step or each.expires <= now:  # It may be retried for ever.
                    self._forget(each)
            self._unseen.setdefault(step.claim, []).append(unseen)
            for pool in pools_of(step.allocation):
                self._unseen_in.setdefault(pool, set()).add(unseen)
        return waiting or [step for step, _ in steps]

    def release(self, pods: Collection[Pod], cause: Cause) -> Sequence[Step]:
        """An allocation that no pod is reserved for is given up only if it leaves them no node."""
        uids, steps = {pod.uid for pod in pods}, []
        keys = (key_of(pod, each) for pod in pods for each in pod.shape.device_claims)
        for key in dict.fromkeys(filter(None, keys)):
            if not ((claim := self._claims.get(key)) and claim.allocation):
                continue
            others = tuple(each for each in claim.reserved_for if each.uid not in uids)
            unused = FINALIZER in claim.finalizers and not (others or self._index.payers(key))
            in_the_way = cause.reason is Reason.UNSCHEDULABLE or key in self.releasing
            if others != claim.reserved_for or (unused and in_the_way):
                steps.append(ReleaseClaim(key, claim.uid, claim.resource_version, others, unused))
                if key not in self.releasing:
                    self.releasing.add(key)
                    self._index.outdate_users([key])
        return steps

    def _reserve(
        self, held: Held, node: str, pods: list[Pod], now: float
    ) -> ReserveClaim | Cause | None:
        key, claim, uids = held.claim, self._claims.get(held.claim), {pod.uid for pod in pods}
        if claim is None or claim.terminating or claim.spec != held.spec:
            return _failed(f"Claim {key} was deleted or replaced.")
        if not (held.named or claim.controller_uid in uids):
            return _failed(f"Claim {key} was not created for its pod.")
        earlier = [each for each in self._unseen.get(key, ()) if uids.isdisjoint(each.pods)]
        if key in self.releasing or (earlier and self._may_land(earlier, now)):
            return _IN_TURN
        if claim.allocation is None:
            if held.found:  # Its pods may not have been charged for it.
                return _failed(f"Claim {key} was cleared meanwhile.")
            if cause := self._changed_class(held, pods[0]) or self._obstacle(held, node, now):
                return cause
        elif claim.allocation.results != held.allocation.results:
            return _failed(f"Claim {key} was given other devices meanwhile.")
        uids -= {each.uid for each in claim.reserved_for}
        more = tuple([Consumer("pods", pod.name, pod.uid) for pod in pods if pod.uid in uids])
        if len(reserved := claim.reserved_for + more) > MOST_CONSUMERS:
            return _failed(f"Claim {key} has come to be reserved for {MOST_CONSUMERS} pods.")
        if claim.allocation and not more:
            return None
        allocation = None if claim.allocation else held.allocation
        identity = key, claim.uid, claim.resource_version
        return ReserveClaim(*identity, reserved, claim.spec, allocation, claim.finalizers)

    def _changed_class(self, held: Held, pod: Pod) -> Cause | None:
        """A planned pod still has the classes by which its devices were chosen."""
        named = {each.class_name for each in held.spec.alternatives}
        for each in (wants_of(pod) or Wants()).classes:
            if each.key in named and self._catalog.of(DeviceClass).get(each.key) != each:
                return _failed(f"DeviceClass {each.key} was changed or deleted meanwhile.")
        return None

    def _obstacle(self, held: Held, node: str, now: float) -> Cause | None:
        """Why the planned devices cannot be written to an unallocated claim."""
        pools, inventory = pools_of(held.allocation), reach_of(self._catalog.node(node)).inventory
        if not self._supply.is_published(held.allocation):
            return _failed(f"A device that was chosen for claim {held.claim} is gone.")

        def fits(allocations: Iterable[tuple[str, Allocation]]) -> bool:
            return _fits(inventory, NOTHING_TAKEN.plus(allocations), held)

        allocated = self._index.allocated_in(pools).items()
        writes = {each for pool in pools for each in self._unseen_in.get(pool, ())}
        unseen = {
            each: (each.step.claim, each.step.allocation)
            for each in writes
            if each.step.allocation and each.step.claim != held.claim and each.expires > now
        }
        if fits([*allocated, *unseen.values()]):
            return None
        ending = self._index.leaving | self.releasing
        if not fits(each for each in allocated if each[0] not in ending):
            return _failed(f"A device that was chosen for claim {held.claim} went to another.")
        if not fits(allocated):
            return _UNCLEARED
        self._may_land(unseen, now)
        return _UNCONFIRMED

    def _may_land(self, writes: Collection[_Unseen], now: float) -> bool:
        for each in writes:
            each.expires = min(each.expires, now + _PATIENCE_SECONDS)
            if each.expires <= now:
                self._forget(each)
        return any(each.expires > now for each in writes)

    def _forget(self, write: _Unseen) -> None:
        self._unseen[key := write.step.claim].remove(write)
        if not self._unseen[key]:
            del self._unseen[key]
        for pool in pools_of(write.step.allocation):
            self._unseen_in[pool].remove(write)
            if not self._unseen_in[pool]:
                del self._unseen_in[pool]


def _fits(inventory: Inventory, taken: Taken, held: Held) -> bool:
    own = NOTHING_TAKEN.plus([(held.claim, held.allocation)])
    shared = {result.device for _, _, result in own.shares}
    if taken.whole & (own.whole | shared) or any(e[2].device in own.whole for e in taken.shares):
        return False
    if not (limits := inventory.layout.limits):
        return True
    before, after = counters_used(inventory, taken), counters_used(inventory, taken | own)
    return all(n <= limits[counter] or n == before[counter] for counter, n in after.items())


def counters_used(inventory: Inventory, taken: Taken) -> Counter[int]:
    use = inventory.use(taken)
    amounts = Counter(dict(use.capacity))
    for device in members(use.whole | use.shared):
        amounts.update(dict(inventory.layout.consumes[device]))
    return amounts


def _failed(message: str) -> Cause:
    return Cause(Reason.ERROR, message, topic="devices")
