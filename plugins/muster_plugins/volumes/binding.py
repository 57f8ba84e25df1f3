"""From a plan to bound claims: the choices made for a pod, and whether they have come true."""

from msgspec import Struct

from muster.framework import BindContext, Catalog, Cause, Reason
from muster.model.nodes import Node
from muster.model.steps import ReserveVolume, SelectNode, Step
from muster.model.storage import Capacity, Claim, StorageClass, Volume

EXTENSION = "volumes"

# A volume that exists, or the room or the class that a new one is to be provisioned from.
Source = Volume | Capacity | StorageClass


class Choice(Struct, frozen=True):
    """How an unbound claim is to get its volume. The objects are as the cycle saw them."""

    claim: Claim
    source: Source
    node: str = ""  # The one that a provisioner is told of.
    written: bool = False  # The objects say so already.

    @property
    def step(self) -> Step:
        claim, source = self.claim, self.source
        if isinstance(source, Volume):
            version = source.resource_version
            return ReserveVolume(source.key, source.uid, version, claim.key, claim.uid)
        return SelectNode(claim.key, claim.uid, claim.resource_version, self.node)

    def failure(self, claim: Claim, catalog: Catalog) -> str | None:
        """Why the claim, as it is now, will not be bound in this way."""
        if isinstance(self.source, Volume):
            volume = catalog.of(Volume).get(self.source.key)
            if volume and (volume.is_reserved_for(claim) or self._unseen(self.source, volume)):
                return None
            return f"Volume {self.source.key} is no longer there for claim {claim.key}."
        if claim.selected_node == self.node or self._unseen(self.claim, claim):
            return None
        return f"No volume could be provisioned for claim {claim.key} on node {self.node}."

    def _unseen(self, before: Claim | Volume, now: Claim | Volume) -> bool:
        """Whether the watch has yet to show our write.

        The write names the version that the cycle saw. So any later version either follows the
        write, or has made it fail.
        """
        return not self.written and now.resource_version == before.resource_version


class PodVolumes(Struct, frozen=True):
    """What a pod's bind context keeps of its claims."""

    node: Node
    claims: tuple[Claim, ...]
    choices: dict[str, Choice]  # By claim, for those that were unbound.


def pre_bind(context: BindContext, catalog: Catalog) -> Cause | None:
    pod_volumes: PodVolumes = context.extensions[EXTENSION]
    waiting = None
    for planned in pod_volumes.claims:
        claim = catalog.of(Claim).get(planned.key)
        if claim is None or claim.uid != planned.uid or claim.terminating or claim.lost:
            return _failed(f"Claim {planned.key} was deleted, or lost its volume.")
        volume = catalog.of(Volume).get(claim.volume) if claim.bound else None
        if volume is None:
            choice = None if claim.bound else pod_volumes.choices.get(claim.key)
            if choice and (failure := choice.failure(claim, catalog)):
                return _failed(failure)
            waiting = waiting or claim
        elif not volume.reach.includes(pod_volumes.node):
            return _failed(f"Node {context.node} cannot use the volume of claim {claim.key}.")
    if waiting is None:
        return None
    message = f"Places are held until every volume is ready. Claim {waiting.key} has none yet."
    return Cause(Reason.WAITING_FOR_VOLUMES, message, topic="binding")


def _failed(message: str) -> Cause:
    return Cause(Reason.ERROR, message, topic="volumes")
