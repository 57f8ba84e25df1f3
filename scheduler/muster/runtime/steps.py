"""Carries out the steps that a plan needs before its pods are bound."""

from collections.abc import Callable

from muster.kube.client import Client, KubeError
from muster.kube.dialects import godel
from muster.kube.wire.inventory import size_annotation
from muster.kube.wire.storage import BOUND_BY_CONTROLLER, SELECTED_NODE
from muster.kube.writes import group_path, merge
from muster.model.profiles import extract_profile_name
from muster.model.steps import (
    AdvertiseSlices,
    LockPodGroup,
    NominateNode,
    ReserveVolume,
    SelectNode,
    Step,
)
from muster.state.effects import RunStep
from muster.state.events import StepFinished
from muster.state.state import State


class Steps:
    def __init__(self, state: State, client: Client, may_write: Callable[[], bool]) -> None:
        self._state = state
        self._client = client
        self._may_write = may_write

    async def carry_out(self, effect: RunStep) -> StepFinished:
        """Runs in one slot of the binder's pool."""
        error = None
        try:
            if not self._may_write():
                error = "This replica lost the Lease."
            elif self._state.wants_step(effect.plan_id):
                await run_step(self._client, effect.step)
        except KubeError as failure:
            error = f"Preparing to bind failed: {failure}"
        return StepFinished(effect.plan_id, error)


async def run_step(client: Client, step: Step) -> None:
    match step:
        case LockPodGroup(group, uid):
            metadata = {"uid": uid, "annotations": {godel.LOCK: godel.LOCKED_FOR_BINDING}}
            await merge(client, group_path(group), {"metadata": metadata})
        case ReserveVolume(volume, uid, version, claim, claim_uid):
            namespace, name = claim.split("/")
            reference = {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "namespace": namespace,
                "name": name,
                "uid": claim_uid,
            }
            metadata = {
                "uid": uid,
                "resourceVersion": version,
                "annotations": {BOUND_BY_CONTROLLER: "yes"},
            }
            patch = {"metadata": metadata, "spec": {"claimRef": reference}}
            await merge(client, f"/api/v1/persistentvolumes/{volume}", patch)
        case SelectNode(claim, uid, version, node):
            namespace, name = claim.split("/")
            path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{name}"
            metadata = {
                "uid": uid,
                "resourceVersion": version,
                "annotations": {SELECTED_NODE: node},
            }
            await merge(client, path, {"metadata": metadata})
        case NominateNode(namespace, name, uid, node):
            path = f"/api/v1/namespaces/{namespace}/pods/{name}/status"
            await merge(
                client, path, {"metadata": {"uid": uid}, "status": {"nominatedNodeName": node}}
            )
        case AdvertiseSlices(node, resource):
            # Whole cards need no asking: an agent that runs offers them.
            if profile := extract_profile_name(resource):
                metadata = {"annotations": {size_annotation(profile): "wanted"}}
                await merge(client, f"/api/v1/nodes/{node}", {"metadata": metadata})
        case _:
            raise TypeError(f"no way to carry out {step}")
