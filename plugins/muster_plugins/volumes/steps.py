"""The writes that get a claim its volume, and those that take them back.

Each write names a version of its object. An undo therefore fails once the volume controller has
acted on the write, and never takes a volume from a claim that is being bound.
"""

from typing import Any

from muster.framework import Framework, Patch, Step
from muster.model.steps import ReserveVolume, SelectNode
from muster_plugins.volumes import simulated
from muster_plugins.volumes.decoders import SELECTED_NODE

_BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"


class _UnreserveVolume(Step, frozen=True):
    done: ReserveVolume


class _UnselectNode(Step, frozen=True):
    done: SelectNode


def add_steps(framework: Framework) -> None:
    add = framework.add_step
    add(ReserveVolume, _reserve, undo=_UnreserveVolume, simulate=simulated.bind_reserved)
    add(SelectNode, _select, undo=_UnselectNode, simulate=simulated.provision_selected)
    # A simulated claim is bound at once, which leaves nothing to take back.
    add(_UnreserveVolume, _unreserve, undo=None, simulate=None)
    add(_UnselectNode, _unselect, undo=None, simulate=None)


def _reserve(step: ReserveVolume) -> list[Patch]:
    namespace, name = step.claim.split("/")
    reference = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "namespace": namespace,
        "name": name,
        "uid": step.claim_uid,
    }
    return _set_claim_reference(step, reference)


def _unreserve(step: _UnreserveVolume) -> list[Patch]:
    return _set_claim_reference(step.done, None)


def _select(step: SelectNode) -> list[Patch]:
    return _set_selected_node(step, step.node)


def _unselect(step: _UnselectNode) -> list[Patch]:
    return _set_selected_node(step.done, None)


def _set_claim_reference(step: ReserveVolume, reference: dict[str, str] | None) -> list[Patch]:
    metadata = _metadata(step, _BOUND_BY_CONTROLLER, "yes" if reference else None)
    body = {"metadata": metadata, "spec": {"claimRef": reference}}
    return [Patch("v1", "persistentvolumes", step.volume, body)]


def _set_selected_node(step: SelectNode, node: str | None) -> list[Patch]:
    body = {"metadata": _metadata(step, SELECTED_NODE, node)}
    return [Patch("v1", "persistentvolumeclaims", step.claim, body)]


def _metadata(step: ReserveVolume | SelectNode, key: str, value: str | None) -> dict[str, Any]:
    return {"uid": step.uid, "resourceVersion": step.resource_version, "annotations": {key: value}}
