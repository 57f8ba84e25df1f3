"""A node, reduced to what placement reads."""

from collections.abc import Mapping

from msgspec import Struct

from muster.model.devices import NodeDevices
from muster.model.gpus import SlicedNode
from muster.model.resources import Resources

HOSTNAME = "kubernetes.io/hostname"
PRODUCT_LABEL = "nvidia.com/gpu.product"

# How the taints begin that Kubernetes and autoscalers put on a node that is failing or leaving.
_OUT_OF_SERVICE = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
)


class Taint(Struct, frozen=True):
    key: str
    effect: str
    value: str = ""


class Window(Struct, frozen=True, order=True):
    """A time for which a node is out of service."""

    start: float
    end: float
    name: str = ""  # Only a window of the config has one.
    covers_new_nodes: bool = False  # It selects by labels that an autoscaler's nodes would share.
    problem: str = ""  # Why the node's annotation cannot be read.


class Node(Struct, frozen=True):
    """Heartbeats are left out, so that a node changes only when it matters."""

    name: str
    allocatable: Resources
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    card_sizes: tuple[int, ...] = ()  # In gb: one for each sliced card, else one from a label.
    cards: SlicedNode | None = None  # The cards with no pods on them. None on an unsliced node.
    features: tuple[str, ...] = ()  # Those that its kubelet declares.
    devices: NodeDevices | None = None  # Those that claims can get.
    ready: bool = True  # Only for display. Placement goes by taints, as kube-scheduler's does.
    # As decoded, its annotation's. In the state, as `Maintenance.windows_of` gives them.
    windows: tuple[Window, ...] = ()

    def outage(self, now: float) -> str:
        """Why its idle GPUs are not free, if so. A taint that dedicates a node is no outage."""
        if any(each.start <= now < each.end for each in self.windows):
            return "maintenance"
        if not self.ready or self.cordoned:
            return "cordoned" if self.ready else "NotReady"
        barring = (each.key for each in self.taints if each.effect != "PreferNoSchedule")
        return next((key.split("/")[-1] for key in barring if key.startswith(_OUT_OF_SERVICE)), "")

    @property
    def product(self) -> str:
        """The name of its GPUs: the label's, or else that of its cards or devices if they agree."""
        if label := self.labels.get(PRODUCT_LABEL):
            return label
        if self.devices and self.devices.product:
            return self.devices.product
        names = {gpu.model for gpu in self.cards.gpus} if self.cards else set()
        return names.pop() if len(names) == 1 else ""


def product_of(node: Node) -> str:
    """For `Nodes.group`, whose cache is keyed by the function."""
    return node.product
