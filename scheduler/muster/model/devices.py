"""What the core knows of device claims: enough to count, charge and hold them.

A plugin's `Amender` fills these values in, and keeps all else in their `details`.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from msgspec import Struct

from muster.model.causes import Cause

if TYPE_CHECKING:
    from muster.model.pods import Pod

Amounts: TypeAlias = tuple[tuple[str, int], ...]  # Of claimed resources, sorted by name.


class DeviceClaim(Struct, frozen=True, rename="camel"):
    """An entry of a pod's `spec.resourceClaims`."""

    name: str
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class DeviceNeeds(Struct, frozen=True, cache_hash=True):
    """What a pod's claims ask for. Its requests have the least that its own claims come to."""

    details: Hashable = None
    obstacle: Cause | None = None  # Why no node will do for now, or it cannot start on its own.
    most: Amounts = ()  # The most that its own claims can come to.
    shared: tuple[tuple[str, Amounts], ...] = ()  # By claim: paid once, for all that use it.
    products: frozenset[str] = frozenset()  # Those that its GPUs can be of.
    allocated: bool = False  # It has no node, yet keeps devices that `Amender.release` could free.


class ClaimedGpu(NamedTuple):
    product: str
    parts: int  # In the units of quota.
    memory_gb: float


class Grant(Struct, frozen=True, cache_hash=True):
    """The devices of one claim, on a pod that has a place."""

    claim: str
    exclusive: frozenset[Hashable]  # The devices that the commit must find in no other claim.
    gpus: tuple[ClaimedGpu, ...]  # What this pod pays for.
    details: Hashable


class NodeDevices(Struct, frozen=True):
    """The devices that a node can reach."""

    details: object
    own: Amounts = ()  # The part of its allocatable that no other node offers too.
    product: str = ""  # Of its GPUs, if they agree.
    divided: bool = False  # Claims can get less than a whole one of its GPUs.


class DeviceUse(Struct, frozen=True):
    """What one claim has of a card."""

    device: str
    profile: str  # Empty unless the device is a MIG part.
    share: float
    claim: str
    pods: tuple["Pod", ...]  # Those of the card's node that use the claim, the bound ones first.


class ClaimableCard(Struct, frozen=True):
    """A GPU that claims get whole or in parts. What is neither used nor free is unavailable."""

    name: str
    uuid: str
    product: str
    memory_gb: int
    free: float
    uses: Sequence[DeviceUse]
