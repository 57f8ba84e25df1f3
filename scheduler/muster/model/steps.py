"""Writes that must succeed before any pod of a plan is bound."""

from msgspec import Struct

from muster.model.gangs import GangKey

GODEL_API = "scheduling.godel.kubewharf.io/v1alpha1"
GODEL_LOCK = "godel.bytedance.com/podgroup-final-op-lock"
LOCKED_FOR_BINDS = "binder"
# A node has one annotation for each wanted size of slice, so that no write needs to read first.
SIZE_PREFIX = "slices.muster.dev/"


class Step(Struct, frozen=True):
    """Register each subclass with `framework.add_step`."""


class LockPodGroup(Step, frozen=True):
    """Take Gödel's lock, after which the PodGroup can no longer time out."""

    group: GangKey
    uid: str


class ReserveVolume(Step, frozen=True):
    """Reserve a volume for a claim. The volume controller then binds the two."""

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
    """Show on a pod the node where its victims are leaving. Other schedulers respect that too."""

    namespace: str
    name: str
    uid: str
    node: str
