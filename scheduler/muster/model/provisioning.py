"""ProvisioningRequests, by which a waiting gang's nodes are asked of an autoscaler as a whole."""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from muster.model.catalog import Entry, KindAccess
from muster.model.constraints import Shape
from muster.model.gangs import GangKey

# The annotations by which a pod cites a request. Autoscalers heed them only as a pair.
CONSUMES = "autoscaling.x-k8s.io/consume-provisioning-request"
CLASS_NAME = "autoscaling.x-k8s.io/provisioning-class-name"
NAME_PREFIX = "muster-"  # Of Muster's own requests.
PROVISIONING_API = "autoscaling.x-k8s.io/v1"
PROVISIONING_REQUESTS = "provisioningrequests.autoscaling.x-k8s.io"

_NOT_SERVED = f"the cluster does not serve ProvisioningRequests in {PROVISIONING_API}"
_FORBIDDEN = "Muster may not watch ProvisioningRequests (see the Helm value provisioningRequests)"


class ProvisioningClass(Struct, frozen=True, rename="camel"):
    """A Queue's `provisioning`."""

    class_name: str
    parameters: dict[str, str] = {}


class PodSet(Struct, frozen=True):
    """Pods that are alike to an autoscaler."""

    shape: Shape
    labels: Mapping[str, str]
    priority: int
    count: int


class Purpose(Struct, frozen=True):
    """What Muster records on a request, so that a later leader can adopt it."""

    scheduler: str
    gang: GangKey
    digest: str  # Of the class and the pod sets.


class Outcome(Enum):
    CREATED = auto()
    ACCEPTED = auto()
    PROVISIONED = auto()
    FAILED = auto()
    BOOKING_EXPIRED = auto()
    CAPACITY_REVOKED = auto()


class ProvisioningRequest(Entry, frozen=True):
    uid: str = ""
    purpose: Purpose | None = None  # None if it is someone else's, or is being deleted.
    created: float = 0.0
    owners: tuple[str, ...] = ()  # The UIDs of some members.
    provisioning: ProvisioningClass | None = None
    templates: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    outcome: Outcome = Outcome.CREATED
    reason: str = ""  # These two are the autoscaler's.
    message: str = ""

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]


def why_unusable(access: Mapping[str, KindAccess]) -> str:
    """Empty if requests can be made. Until a driver says otherwise, they are not served."""
    kind = access.get(PROVISIONING_REQUESTS)
    if kind and not kind.problem:
        return ""
    why = _FORBIDDEN if kind and kind.forbidden else _NOT_SERVED
    return f"spec.provisioning has no effect, since {why}."


def without_citation(annotations: Mapping[str, str]) -> Mapping[str, str]:
    if CONSUMES not in annotations:
        return annotations
    return {key: value for key, value in annotations.items() if key not in (CONSUMES, CLASS_NAME)}
