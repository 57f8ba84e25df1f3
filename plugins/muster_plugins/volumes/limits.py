"""The most volumes that a CSI driver can attach to one node. A volume is known by its claim."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from msgspec import Struct

from muster.framework import Catalog, Counts, Mask, NodeRow, Nodes, Snapshot
from muster.model.nodes import Node
from muster.model.resources import LARGEST_AMOUNT
from muster.model.storage import Attachment, Claim, CsiNode, StorageClass, Volume
from muster_plugins.volumes.needs import MemberClaims, claims_on


class Load(Struct, frozen=True):
    """A pod's volumes of one driver. Only those that a node might have already are named."""

    driver: str
    own: int
    shared: frozenset[str]


@dataclass(frozen=True)
class _LimitOf:
    """Equal, and so answered from one cached column, for as long as no CSINode changes."""

    driver: str
    epoch: int
    catalog: Catalog = field(compare=False)

    def __call__(self, node: Node) -> int:
        csi_node = self.catalog.of(CsiNode).get(node.name)
        return csi_node.limits.get(self.driver, LARGEST_AMOUNT) if csi_node else LARGEST_AMOUNT


class Limits:
    """Counts attached volumes against the limits, for one cycle."""

    def __init__(self, snapshot: Snapshot, members: MemberClaims) -> None:
        self._snapshot = snapshot
        self._catalog = snapshot.catalog
        self._members = members
        self._limits: dict[str, Counts | None] = {}

    def loads(self, claims: Iterable[Claim]) -> frozenset[Load]:
        """One for each of their drivers that has a limit somewhere."""
        keys: dict[str, list[str]] = defaultdict(list)
        for claim in claims:
            if (driver := self._driver(claim)) and self._limit(driver) is not None:
                keys[driver].append(claim.key if self._may_be_attached(claim) else "")
        return frozenset(
            Load(driver, each.count(""), frozenset(each) - {""}) for driver, each in keys.items()
        )

    def exceeded(self, load: Load, nodes: Nodes) -> Mask:
        everywhere = self._limit(load.driver)
        assert everywhere is not None
        limits = everywhere[nodes.rows]
        # The sum overstates, but takes no look-ups and clears all but the nearly full nodes.
        at_most = nodes.measure(_claim_count) + self._attachment_counts[nodes.rows]
        mask = at_most + load.own + len(load.shared) > limits
        for at in mask.nonzero()[0].tolist():
            attached = self._attached(int(nodes.rows[at]), nodes.snapshot, load.driver)
            added = load.own + len(load.shared - attached)
            mask[at] = added > 0 and len(attached) + added > limits[at]
        return mask

    def _limit(self, driver: str) -> Counts | None:
        """For each node, or None if no node has one."""
        if driver not in self._limits:
            limit_of = _LimitOf(driver, self._catalog.epoch(CsiNode), self._catalog)
            limits = self._snapshot.nodes.group(limit_of).map(int)
            self._limits[driver] = limits if (limits < LARGEST_AMOUNT).any() else None
        return self._limits[driver]

    def _driver(self, claim: Claim) -> str:
        if volume := self._catalog.of(Volume).get(claim.volume):
            return volume.driver
        storage_class = self._catalog.of(StorageClass).get(claim.request.storage_class)
        return storage_class.provisioner if storage_class else ""

    def _may_be_attached(self, claim: Claim) -> bool:
        members = self._members
        return members.is_shared(claim) or members.is_in_use(claim) or claim.volume in self._volumes

    def _attached(self, row: int, draft: Snapshot, driver: str) -> set[str]:
        claims = filter(None, map(self._catalog.of(Claim).get, claims_on(draft.row(row))))
        attached = {claim.key for claim in claims if self._driver(claim) == driver}
        # An attachment outlasts its pod, and takes a slot until the volume is detached.
        for attachment in self._attachments.get(row, ()):
            if attachment.driver == driver:
                volume = self._catalog.of(Volume).get(attachment.volume)
                attached.add(self._claim_of(volume) or attachment.key)
        return attached

    def _claim_of(self, volume: Volume | None) -> str | None:
        claim = self._catalog.of(Claim).get(volume.claim) if volume else None
        return claim.key if claim and volume and claim.volume == volume.key else None

    @cached_property
    def _attachments(self) -> dict[int, list[Attachment]]:
        by_row = defaultdict(list)
        for attachment in self._catalog.of(Attachment).values():
            if attachment.volume and (row := self._snapshot.locate(attachment.node)) is not None:
                by_row[row].append(attachment)
        return by_row

    @cached_property
    def _attachment_counts(self) -> Counts:
        counts = np.zeros(len(self._snapshot), np.int64)
        counts[list(self._attachments)] = list(map(len, self._attachments.values()))
        return counts

    @cached_property
    def _volumes(self) -> set[str]:
        """The volumes that are attached somewhere."""
        return {each.volume for attachments in self._attachments.values() for each in attachments}


def _claim_count(row: NodeRow) -> int:
    return len(claims_on(row))
