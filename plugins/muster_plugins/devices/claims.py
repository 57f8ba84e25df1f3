"""Owns which pods use each claim, and so how each allocated claim keeps its devices.

A claim that the controller will clear once its bound pods have ended is carried by those pods in
their rows, so that evicting them frees its devices on a draft. Once they have gone it is `leaving`:
its devices may be planned for, though not written yet. Any other allocated claim is `fixed`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from muster.framework import Catalog, Change, Outdated, Pod
from muster.model.devices import DeviceClaim
from muster_plugins.devices.entries import FINALIZER, Allocation, PoolId, ResourceClaim, Taken
from muster_plugins.devices.supply import Supply, pools_of

NOTHING_TAKEN = Taken()


class User(NamedTuple):
    node: str
    placed: bool  # By Muster, so some queue pays for it.


def key_of(pod: Pod, reference: DeviceClaim) -> str | None:
    """The key of a pod's claim, or None if the pod's status names none."""
    name = reference.resource_claim_name or (pod.generated_claims or {}).get(reference.name)
    return f"{pod.namespace}/{name}" if name else None


class ClaimIndex:
    def __init__(self, catalog: Catalog, supply: Supply) -> None:
        self.outdated = Outdated()
        self.leaving: set[str] = set()
        self.wide_epoch = 0  # Changes with the claims on devices that several nodes reach.
        self._claims = catalog.of(ResourceClaim)
        self._supply = supply
        self._users: dict[str, dict[str, User]] = {}
        self._keys: dict[str, tuple[tuple[str, ...], User]] = {}  # By the pod's UID.
        self._gone: dict[str, set[str]] = {}  # The pods that have left, but are still reserved for.
        self._by_pool: dict[PoolId, dict[str, Allocation]] = {}
        self._fixed: dict[str, Allocation] = {}
        self._fixed_in: dict[PoolId, Taken] = {}

    def users(self, key: str) -> Mapping[str, User]:
        return self._users.get(key, {})

    def payers(self, key: str) -> list[str]:
        """The bound pods among which a claim's cost is split. Each must go for it to be freed."""
        bound = {uid: user for uid, user in self.users(key).items() if user.node}
        return [uid for uid, user in bound.items() if user.placed] or list(bound)

    def unbound(self) -> Iterator[str]:
        return (uid for uid, (_, user) in self._keys.items() if not user.node)

    def allocated_in(self, pools: Iterable[PoolId]) -> dict[str, Allocation]:
        return {key: each for pool in pools for key, each in self._by_pool.get(pool, {}).items()}

    def fixed_in(self, pool: PoolId) -> Taken:
        if pool not in self._by_pool:
            return NOTHING_TAKEN
        if pool not in self._fixed_in:
            fixed = [each for each in self._by_pool[pool].items() if each[0] in self._fixed]
            self._fixed_in[pool] = NOTHING_TAKEN.plus(fixed) if fixed else NOTHING_TAKEN
        return self._fixed_in[pool]

    def on_no_row(self, pools: Iterable[PoolId]) -> Taken:
        """A pod may outlive its node, and still keep a device that other nodes reach."""
        nodes = self._supply.nodes
        return NOTHING_TAKEN.plus(
            (key, allocation)
            for key, allocation in self.allocated_in(pools).items()
            if key in self._fixed
            or any(user.node and user.node not in nodes for user in self.users(key).values())
        )

    def put_pod(self, uid: str, keys: tuple[str, ...], user: User) -> None:
        old_keys, old = self._keys.get(uid, ((), user))
        self._keys[uid] = keys, user
        for key in () if (keys, user) == (old_keys, old) else {*old_keys, *keys}:
            self._put_user(key, uid, user if key in keys else None)

    def remove_pod(self, uid: str) -> None:
        for key in self._keys.pop(uid, ((), None))[0]:
            if uid in _reserved(self._claims.get(key)):
                self._gone.setdefault(key, set()).add(uid)
            self._put_user(key, uid, None)

    def put_claim(self, key: str, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        for pool in pools_of(old.allocation if old else None):
            del self._by_pool[pool][key]
            if not self._by_pool[pool]:
                del self._by_pool[pool]
                self._fixed_in.pop(pool, None)
        if new and (allocation := new.allocation):
            for pool in pools_of(allocation):
                self._by_pool.setdefault(pool, {})[key] = allocation
        if (gone := self._gone.pop(key, None)) and (gone := gone & _reserved(new)):
            self._gone[key] = gone
        users, fewer = self.users(key), old and len(old.reserved_for) > len(_reserved(new))
        if fewer and any(not user.node for user in users.values()):
            self.outdated.change |= Change.PLUGIN_OBJECT  # It may have been full.
        self.outdate_users([key])
        if self._classify(key) and self.payers(key):
            self.outdated.change |= Change.POD_CHANGED  # Evicting its pods would now free it.

    def outdate_users(self, keys: Collection[str]) -> None:
        for key in keys:
            self.outdated.pods |= dict.fromkeys(self.users(key))

    def _put_user(self, key: str, uid: str, user: User | None) -> None:
        users = self._users.setdefault(key, {})
        before, old = len(users), users.pop(uid, None)
        if user:
            users[uid] = user
        elif not users:
            del self._users[key]
        bound = (old and old.node) or (user and user.node)
        if max(before, len(users)) > 1 and (bound or min(before, len(users)) == 1):
            self.outdate_users([key])
        self._classify(key)

    def _classify(self, key: str) -> bool:
        """Returns whether the claim is no longer fixed."""
        claim, users, fixed = self._claims.get(key), self.users(key), None
        self.leaving.discard(key)
        if claim and claim.allocation:
            reserved = _reserved(claim)
            staying = reserved - self._gone.get(key, set())
            # A claim that its pod owns is deleted with the pod.
            ends = reserved and (FINALIZER in claim.finalizers or claim.controller_uid in reserved)
            if not (ends and all(uid in users and users[uid].node for uid in staying)):
                fixed = claim.allocation
            elif not staying:
                self.leaving.add(key)
        old = self._fixed.pop(key, None)
        if fixed:
            self._fixed[key] = fixed
        if old != fixed:
            self._note_taken(pools_of(old), freed=not self.payers(key))
            self._note_taken(pools_of(fixed), freed=False)
        return old is not None and fixed is None

    def _note_taken(self, pools: Iterable[PoolId], *, freed: bool) -> None:
        for pool in pools:
            self._fixed_in.pop(pool, None)
            if name := self._supply.node_of(pool):
                self.outdated.rows[name] = freed or self.outdated.rows.get(name, False)
            elif pool in self._supply.wide:
                self.wide_epoch += 1
                self.outdated.change |= Change.PLUGIN_OBJECT if freed else Change.NONE


def _reserved(claim: ResourceClaim | None) -> set[str]:
    return {each.uid for each in claim.reserved_for} if claim else set()
