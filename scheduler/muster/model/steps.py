"""Writes that must succeed before any pod of a plan is bound."""

from msgspec import Struct

from muster.model.gangs import GangKey


class Step(Struct, frozen=True):
    pass


class LockPodGroup(Step, frozen=True):
    """Take Gödel's lock, after which the PodGroup can no longer time out."""

    group: GangKey
    uid: str


class ReserveVolume(Step, frozen=True):
    """Set a volume aside for a claim. The volume controller then binds the two."""

    volume: str
    uid: str
    resource_version: str
    claim: str
    claim_uid: str


class SelectNode(Step, frozen=True):
    """Ask a claim's provisioner for a volume that this node can use."""

    claim: str
    uid: str
    resource_version: str
    node: str


class AdvertiseSlices(Step, frozen=True):
    """Ask a node's agent to offer a resource to its kubelet."""

    node: str
    resource: str


class NominateNode(Step, frozen=True):
    """Show on a pod the node that is being cleared for it. Other schedulers respect that too."""

    namespace: str
    name: str
    uid: str
    node: str
