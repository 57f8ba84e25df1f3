"""How a plugin makes claimed devices into counted resources, which the core needs no more of.

The state tells an amender of each object, and stores the pods and nodes that come back. So quota,
eviction, holds and packing see a claimed GPU as they see a requested one.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct, structs

from muster.framework.hints import Change
from muster.model.catalog import Entry
from muster.model.causes import Cause
from muster.model.constraints import Shape
from muster.model.devices import Amounts, ClaimableCard, DeviceNeeds, Grant
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.resources import Resources, is_claimed
from muster.model.steps import Step

if TYPE_CHECKING:
    from muster.framework.plans import BindContext
    from muster.framework.rows import NodeRow
    from muster.framework.snapshot import Snapshot


class Outdated(Struct):
    """What must be looked at again, since objects that it depends on have changed."""

    pods: dict[str, None] = {}  # By UID.
    nodes: dict[str, None] = {}
    # Nodes on which predicates may answer otherwise, with whether devices have come free there.
    rows: dict[str, bool] = {}
    templates: bool = False
    change: Change = Change.NONE


class AmenderViews(Protocol):
    """What the commands, the status page and the simulator ask. None of it changes the amender."""

    def cards(self, row: "NodeRow") -> Sequence[ClaimableCard]:
        """The node's own devices that count as GPUs."""

    def devices_of(self, pod: Pod) -> list[str]:
        """Those that its claims are allocated, each as driver/pool/device."""

    def problems(self) -> Iterable[tuple[str, list[str]]]:
        """The mistakes in classes and devices, each with the objects that it concerns."""

    def simulate_controller(self, pod: Pod) -> tuple[Pod, Sequence[Entry]]:
        """A pod and its changed claims, once the controller has seen it come or end."""

    def simulate_drivers(self, model: str, nodes: Sequence[str]) -> Sequence[Entry]:
        """What would be published for new nodes that have the devices of the node `model`."""


class Amender(Protocol):
    """One is made for each state. It sees only the pods that have `spec.resourceClaims`."""

    @property
    def views(self) -> AmenderViews: ...

    def put_entry(self, old: Entry | None, new: Entry | None) -> None:
        """An object of one of the plugin's kinds has changed in the catalog, or a `KindAccess`."""

    def put_node(self, name: str, node: Node | None) -> Node | None:
        """The node with its `devices`, and its allocatable raised by them."""

    def put_pod(self, pod: Pod, planned: Sequence[Grant]) -> Pod:
        """The pod as `amended` makes it. A bound one has `planned` until its claims show more."""

    def remove_pod(self, uid: str) -> None:
        """The pod has ended or gone."""

    def template(self, pod: Pod) -> Pod:
        """Like `put_pod`, for a pod that does not exist yet."""

    def take_outdated(self) -> Outdated | None:
        """What has become outdated since the last call."""

    def candidates(self, pod: Pod) -> Sequence[int]:
        """For each request, how many devices would do if free. The fewest come first."""

    def choose(self, pod: Pod, row: "NodeRow", draft: "Snapshot | None") -> Pod | None:
        """The pod with its devices on a node, or None. With no draft, only the row is read."""

    def prepare(self, contexts: Collection["BindContext"], now: float) -> Cause | Sequence[Step]:
        """The last steps of a plan that waits for nothing else, or why it cannot have them yet."""

    def release(self, pods: Collection[Pod], cause: Cause) -> Sequence[Step]:
        """The steps that free the devices of pods that wait for this cause, and are in no plan."""


def amended(
    pod: Pod, needs: DeviceNeeds | None, amounts: Amounts, grants: tuple[Grant, ...] = ()
) -> Pod:
    """The pod with these claimed amounts among its requests, in place of any earlier ones."""
    shape, requests = _amended_shape(pod.shape, needs, amounts)
    return structs.replace(pod, shape=shape, requests=requests, devices=grants)


@lru_cache(maxsize=4096)
def _amended_shape(
    shape: Shape, needs: DeviceNeeds | None, amounts: Amounts
) -> tuple[Shape, Resources]:
    plain = (each for each in shape.requests if not is_claimed(each[0]))
    requests = tuple(sorted((*plain, *(each for each in amounts if each[1]))))
    return _interned(structs.replace(shape, requests=requests, devices=needs))


@lru_cache(maxsize=4096)
def _interned(shape: Shape) -> tuple[Shape, Resources]:
    """Replicas are known by having the very same shape, however each came by it."""
    return shape, dict(shape.requests)
