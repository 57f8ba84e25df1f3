"""What the claims of each member ask of its node, or why no node will do for now."""

from collections import Counter, defaultdict
from functools import cached_property

from msgspec import Struct

from muster.framework import Cause, NodeRow, Pod, Reason, SchedulingContext
from muster.model.storage import Claim, Reach, StorageClass, Volume, VolumeRequest
from muster_plugins.volumes.binding import Choice
from muster_plugins.volumes.supply import Supply


class Needs(Struct):
    claims: list[Claim] = []
    reach: Reach = Reach()  # Of the volumes that it has, or that are reserved for it.
    selected_nodes: frozenset[str] = frozenset()
    settled: list[Choice] = []  # For unbound claims that leave nothing to choose.
    open: list[Claim] = []  # The other unbound claims, smallest first.


class _ObstacleError(Exception):
    """A claim keeps its pod off every node. The text goes on from the claim's name."""


class MemberClaims:
    """The claims of one attempt's members. Where they are rivals, the older member wins."""

    def __init__(self, context: SchedulingContext, supply: Supply) -> None:
        self.needs: dict[str, Needs] = {}  # Both by the pod's UID.
        self.obstacles: dict[str, Cause] = {}
        self._snapshot = context.snapshot
        self._catalog = context.snapshot.catalog
        self._supply = supply
        self._users: Counter[str] = Counter()
        self._rivals: dict[VolumeRequest, set[str]] = defaultdict(set)
        for demand in context.demands:
            for pod in demand.pods:
                if pod.shape.claims:
                    self._add(pod)

    def is_shared(self, claim: Claim) -> bool:
        """Whether several members use it."""
        return self._users[claim.key] > 1

    def is_in_use(self, claim: Claim) -> bool:
        """Whether a pod that has a place uses it."""
        return claim.key in self._in_use

    def _add(self, pod: Pod) -> None:
        needs = Needs()
        # A claim may be named twice, once as an ephemeral volume.
        ephemeral = {each.name for each in pod.shape.claims if each.ephemeral}
        for name in dict.fromkeys(each.name for each in pod.shape.claims):
            try:
                claim = self._usable(pod, name, ephemeral=name in ephemeral)
                needs.claims.append(claim)
                if claim.bound:
                    needs.reach &= self._volume_of(claim).reach
                else:
                    self._add_unbound(claim, needs)
            except _ObstacleError as obstacle:
                message = f"Claim {name} of pod {pod} {obstacle}."
                cause = Cause(Reason.WAITING_FOR_VOLUMES, message, topic=str(obstacle))
                self.obstacles[pod.uid] = cause
                return
        needs.open.sort(key=lambda claim: claim.request.size_bytes)
        self.needs[pod.uid] = needs
        self._users.update(claim.key for claim in needs.claims)
        for claim in needs.open:
            self._rivals[claim.request].add(claim.key)

    def _usable(self, pod: Pod, name: str, *, ephemeral: bool) -> Claim:
        claim = self._catalog.of(Claim).get(f"{pod.namespace}/{name}")
        if claim is None:
            raise _ObstacleError("has not been created yet" if ephemeral else "does not exist")
        if claim.terminating:
            raise _ObstacleError("is being deleted")
        if claim.lost:
            raise _ObstacleError("has lost its volume")
        if ephemeral and claim.controller_uid != pod.uid:
            raise _ObstacleError("was not created for that pod")
        if claim.request.for_one_pod and (self._users[claim.key] or self.is_in_use(claim)):
            raise _ObstacleError("is ReadWriteOncePod, and another pod uses it")
        return claim

    def _volume_of(self, claim: Claim) -> Volume:
        volume = self._catalog.of(Volume).get(claim.volume)
        if volume is None:
            raise _ObstacleError(f"is bound to volume {claim.volume}, which does not exist")
        return volume

    def _add_unbound(self, claim: Claim, needs: Needs) -> None:
        name = claim.request.storage_class
        storage_class = self._catalog.of(StorageClass).get(name)
        if name and storage_class is None:
            raise _ObstacleError(f"is not bound, and its storage class {name} does not exist")
        if claim.volume or storage_class is None or not storage_class.waits_for_consumer:
            raise _ObstacleError("has not been bound by the volume controller yet")

        choice = self._supply.written_choice(claim, storage_class)
        if choice is None:
            self._check_supply(claim, storage_class, needs)
            needs.open.append(claim)
            return
        needs.settled.append(choice)
        if isinstance(choice.source, Volume):
            needs.reach &= choice.source.reach
        elif self._snapshot.locate(choice.node) is None:
            raise _ObstacleError(f"is being provisioned for node {choice.node}, which is gone")
        else:
            needs.selected_nodes |= {choice.node}

    def _check_supply(self, claim: Claim, storage_class: StorageClass, needs: Needs) -> None:
        if claim.key in self._supply.assumed:
            # That plan's write may yet fail. Once the watch shows it, this one follows suit.
            raise _ObstacleError("is being prepared for another pod")
        if storage_class.provisioner:
            return
        rivals = self._rivals[claim.request]
        own = [each for each in (*needs.open, claim) if each.request == claim.request]
        wanted = len(rivals) + sum(each.key not in rivals for each in own)
        if wanted > len(self._supply.volumes(claim.request)):
            raise _ObstacleError(
                f"finds no free volume that suits it, and class {storage_class.key} makes none"
            )

    @cached_property
    def _in_use(self) -> set[str]:
        return set().union(*self._snapshot.nodes.group_rows(claims_on).values())


def claims_on(row: NodeRow) -> frozenset[str]:
    return frozenset(
        f"{pod.namespace}/{claim.name}" for pod in row.pods for claim in pod.shape.claims
    )
