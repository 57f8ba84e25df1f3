"""A pod's scheduling constraints. Every value here is hashable, so that it can key a cache."""

from msgspec import Struct

from muster.model.devices import DeviceClaim, DeviceNeeds
from muster.model.nodes import Taint
from muster.model.selectors import LabelSelector, NodeTerm

ANY_ADDRESS = "0.0.0.0"


class Toleration(Struct, frozen=True, gc=False):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator in ("", "Equal"):
            return self.value == taint.value
        return self.operator == "Exists"


class HostPort(Struct, frozen=True, gc=False):
    number: int
    protocol: str
    address: str


class PodTerm(Struct, frozen=True, cache_hash=True):
    """An inter-pod affinity term, with its default namespace and label keys filled in."""

    topology_key: str
    selector: LabelSelector | None  # None matches no pod.
    namespaces: frozenset[str]
    namespace_selector: LabelSelector | None = None


class SpreadConstraint(Struct, frozen=True, cache_hash=True):
    topology_key: str
    selector: LabelSelector | None
    max_skew: int
    required: bool
    min_domains: int = 1
    honours_node_affinity: bool = True
    honours_taints: bool = False


class ClaimReference(Struct, frozen=True):
    name: str
    ephemeral: bool = False  # Made for this pod, which must own it.


class GpuShare(Struct, frozen=True):
    """Part of a card, asked for by one of KAI's annotations. With no amount, that is malformed."""

    annotation: str
    fraction: float = 0
    mib: int = 0


class Shape(Struct, frozen=True, cache_hash=True):
    """A pod's requests and scheduling constraints. Pods from one template share one Shape."""

    requests: tuple[tuple[str, int], ...]
    node_selector: LabelSelector = LabelSelector()
    required_nodes: tuple[NodeTerm, ...] | None = None  # Any one term will do.
    preferred_nodes: tuple[tuple[int, NodeTerm], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    host_ports: tuple[HostPort, ...] = ()
    affinity: tuple[PodTerm, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    preferred_pods: tuple[tuple[int, PodTerm], ...] = ()  # Anti-affinity has negative weights.
    spread: tuple[SpreadConstraint, ...] = ()
    claims: tuple[ClaimReference, ...] = ()
    unsupported: tuple[str, ...] = ()  # What Muster cannot honour, each named for the user.
    gpu_share: GpuShare | None = None  # Unless the pod also requests a card or a slice.
    # `requests` has only the slices of the containers that need the most memory at one time. Where
    # containers of other sizes run before or after those, these two fields tell the rest.
    all_slices: tuple[tuple[str, int], ...] = ()  # The most of each size at any one time.
    mps_clients: int = 0  # The most slices, of any sizes, at one time.
    node_features: tuple[str, ...] = ()  # What its node must have in `status.declaredFeatures`.
    mps_user: str = ""  # Whom its slices run as: "uid N", "image NAME", or one of `Users`.
    device_claims: tuple[DeviceClaim, ...] = ()
    devices: DeviceNeeds | None = None  # What those claims ask for, once a plugin has read them.

    @property
    def kubernetes_requests(self) -> dict[str, int]:
        """The requests as the kubelet and ResourceQuotas count them, with every size of slice."""
        return dict(self.requests + self.all_slices)

    @property
    def complexity(self) -> int:
        """Roughly what it costs to check the constraints once, counted in node expressions."""
        terms = [*(self.required_nodes or ()), *(term for _, term in self.preferred_nodes)]
        pod_terms = self.affinity, self.anti_affinity, self.preferred_pods, self.spread
        simple = self.node_selector.requirements, self.tolerations, self.host_ports, self.claims
        nodes = sum([term.complexity for term in terms])
        return nodes + sum(map(len, simple)) + 20 * sum(map(len, pod_terms))

    def tolerates(self, taint: Taint) -> bool:
        return any(toleration.tolerates(taint) for toleration in self.tolerations)

    def is_barred_by(self, taint: Taint) -> bool:
        return taint.effect != "PreferNoSchedule" and not self.tolerates(taint)

    @property
    def has_pod_terms(self) -> bool:
        return bool(self.affinity or self.anti_affinity or self.preferred_pods)
