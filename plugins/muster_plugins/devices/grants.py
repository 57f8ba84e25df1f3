"""The plugin's own values on a pod: what its claims want, and the devices that it has."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from muster.framework import Pod, amended
from muster.model.devices import DeviceClaim, DeviceNeeds, Grant
from muster_plugins.devices.entries import Allocation, ClaimSpec, DeviceClass
from muster_plugins.devices.needs import Needs, needs_of
from muster_plugins.devices.prices import Price, amounts_of


class Want(Struct, frozen=True):
    """One claim of a pod. It has no key unless that matters, so that alike pods have equal ones."""

    name: str  # In the pod's spec.
    spec: ClaimSpec
    allocation: Allocation | None = None
    shared: str = ""  # The claim's key, if other pods use it too.
    paid: bool = False  # Bound pods pay for it already.


class Wants(Struct, frozen=True, cache_hash=True):
    """All claims of a pod: the `details` of its `DeviceNeeds`."""

    claims: tuple[Want, ...] = ()
    classes: tuple[DeviceClass, ...] = ()
    cross_node: bool = False  # Pods on other nodes can decide whether a node will do.
    varies: bool = False  # The claims can cost more than the pod's requests say.
    may_fail: bool = False  # A selector fails on some device.

    def needs(self, claims: Iterable[Want]) -> Needs:
        return needs_of([each.spec for each in claims], {c.key: c for c in self.classes}.get)


class Held(Struct, frozen=True, cache_hash=True):
    """One claim with its devices: the `details` of a `Grant`."""

    claim: str
    spec: ClaimSpec
    allocation: Allocation
    prices: tuple[Price, ...]  # Of the whole claim.
    named: bool  # Other pods may use the claim.
    wide: bool  # Some of its devices are in a pool that several nodes reach.
    found: bool = False  # The claim had this allocation before the pod was placed.


def wants_of(pod: Pod) -> Wants | None:
    details = pod.shape.devices.details if pod.shape.devices else None
    return details if isinstance(details, Wants) else None


def held_by(grants: Iterable[Grant]) -> list[Held]:
    return [each.details for each in grants if isinstance(each.details, Held)]


def reference_to(pod: Pod, want: Want) -> DeviceClaim:
    return next(each for each in pod.shape.device_claims if each.name == want.name)


def granted(
    pod: Pod, needs: DeviceNeeds | None, held: Sequence[tuple[Held, Sequence[Price]]]
) -> Pod:
    """The pod with these devices, and with what it pays for each claim among its requests."""
    grants = tuple(
        Grant(
            each.claim,
            frozenset(
                result.device
                for result in each.allocation.results
                if result.consumed is None and not (result.admin_access or each.found)
            ),
            tuple(filter(None, [price.gpu for price in paid])),
            each,
        )
        for each, paid in held
    )
    return amended(pod, needs, amounts_of(price for _, paid in held for price in paid), grants)


def share_of(prices: Sequence[Price], position: int, payers: int) -> Sequence[Price]:
    """The shares of all payers add up to the whole."""
    if payers == 1:
        return prices
    return [
        each._replace(
            amount=each.amount // payers + ((position + turn) % payers < each.amount % payers),
            memory_gb=each.memory_gb / payers,
        )
        for turn, each in enumerate(prices)
    ]
