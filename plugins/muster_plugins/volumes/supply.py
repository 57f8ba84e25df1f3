"""What unbound claims can draw on, less what is assumed for earlier plans."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from muster.framework import BindContext, Catalog
from muster.model.resources import LARGEST_AMOUNT
from muster.model.storage import (
    Capacity,
    Claim,
    CsiDriver,
    Reach,
    StorageClass,
    Volume,
    VolumeRequest,
)
from muster_plugins.volumes.binding import EXTENSION, Choice, Source


class Offer(Struct, frozen=True):
    source: Source
    reach: Reach
    amount: int  # 1 for a volume, which is taken whole. Otherwise bytes.


class Supply:
    """The volumes and the provisioners' capacity that are free during one cycle."""

    def __init__(self, catalog: Catalog, preparing: Iterable[BindContext]) -> None:
        self._catalog = catalog
        self._preparing = preparing
        self._volumes: dict[VolumeRequest, list[Volume]] = {}

    @cached_property
    def assumed(self) -> dict[str, Choice]:
        """What earlier plans chose for the claims that are still unbound."""
        claims = self._catalog.of(Claim)
        return {
            key: choice
            for context in self._preparing
            if EXTENSION in context.extensions
            for key, choice in context.extensions[EXTENSION].choices.items()
            if key in claims and not claims[key].bound
        }

    def written_choice(self, claim: Claim, storage_class: StorageClass) -> Choice | None:
        """The choice for an unbound claim that the objects show, whoever made it."""
        if claim.selected_node and storage_class.provisioner:
            return Choice(claim, storage_class, claim.selected_node, written=True)
        volume = self._reserved.get((claim.key, claim.uid)) or self._reserved.get((claim.key, ""))
        if volume and volume.suits(claim.request):
            return Choice(claim, volume, written=True)
        return None

    def volumes(self, request: VolumeRequest) -> list[Volume]:
        """The free volumes that suit, smallest first."""
        if request not in self._volumes:
            self._volumes[request] = [each for each in self._free if each.suits(request)]
        return self._volumes[request]

    def offers(self, request: VolumeRequest, most_claims: int) -> Iterator[Offer]:
        """Best first: a volume that exists goes before a new one."""
        alike: Counter[Reach] = Counter()
        for volume in self.volumes(request):
            alike[volume.reach] += 1
            if alike[volume.reach] <= most_claims:  # No claim would get as far as the rest.
                yield Offer(volume, volume.reach, 1)
        storage_class = self._catalog.of(StorageClass)[request.storage_class]
        driver = self._catalog.of(CsiDriver).get(storage_class.provisioner)
        if driver and driver.publishes_capacity:
            yield from self._capacities(request, storage_class)
        elif storage_class.provisioner:
            yield Offer(storage_class, storage_class.reach, LARGEST_AMOUNT)

    def _capacities(self, request: VolumeRequest, storage_class: StorageClass) -> Iterator[Offer]:
        # A driver reports less room only after it has made a volume.
        underway: Counter[str] = Counter()
        for choice in self.assumed.values():
            if isinstance(choice.source, Capacity):
                underway[choice.source.key] += choice.claim.request.size_bytes
        for each in self._catalog.of(Capacity).values():
            big_enough = each.largest_volume_bytes >= request.size_bytes
            if each.storage_class == storage_class.key and big_enough:
                left = max(each.free_bytes - underway[each.key], 0)
                yield Offer(each, each.reach & storage_class.reach, left)

    @cached_property
    def _free(self) -> list[Volume]:
        sources = (choice.source for choice in self.assumed.values())
        taken = {source.key for source in sources if isinstance(source, Volume)}
        volumes = self._catalog.of(Volume).values()
        free = [each for each in volumes if each.available and each.key not in taken]
        return sorted(free, key=lambda each: (each.size_bytes, each.key))

    @cached_property
    def _reserved(self) -> dict[tuple[str, str], Volume]:
        return {(each.claim, each.claim_uid): each for each in self._catalog.of(Volume).values()}
