"""In the simulator, plays the volume controllers and every provisioner. All succeed at once."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from muster.framework import Catalog, Entry, Pod
from muster.model.errors import InputError
from muster.model.nodes import Node
from muster.model.selectors import NodeTerm, Requirement
from muster.model.steps import ReserveVolume, SelectNode
from muster.model.storage import Claim, Reach, StorageClass, Volume

_ZONE = "topology.kubernetes.io/zone"


def ephemeral_claims(pod: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The claims that Kubernetes makes from the templates in a pod."""
    name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
    for volume in pod["spec"].get("volumes", ()):
        match volume:
            case {"ephemeral": {"volumeClaimTemplate": {"spec": dict()} as template}}:
                claim = copy.deepcopy(template) | {
                    "apiVersion": "v1",
                    "kind": "PersistentVolumeClaim",
                }
                if isinstance(metadata := claim.setdefault("metadata", {}), dict):
                    metadata.update(
                        name=f"{name}-{volume.get('name', '')}",
                        namespace=namespace,
                        uid=f"{uid}/{volume.get('name', '')}",
                        ownerReferences=[
                            {"kind": "Pod", "name": name, "uid": uid, "controller": True}
                        ],
                    )
                yield claim
            case {"ephemeral": _}:
                raise InputError("an ephemeral volume has no volumeClaimTemplate.spec")


def bind_at_start(objects: Sequence[Entry | Node | Pod]) -> Iterator[Entry]:
    """Gives claims the default class, and binds those that do not wait for a scheduler."""
    nodes = {each.name: each for each in objects if isinstance(each, Node)}
    classes = {each.key: each for each in objects if isinstance(each, StorageClass)}
    volumes = [each for each in objects if isinstance(each, Volume)]
    unbound = [each for each in objects if isinstance(each, Claim) and not each.bound]
    default = next((each.key for each in classes.values() if each.is_default), "")
    # Claims that name their volume go first, so that no other claim takes it.
    for claim in sorted(unbound, key=lambda each: not each.volume):
        if default and not claim.names_class:
            request = structs.replace(claim.request, storage_class=default)
            claim = structs.replace(claim, request=request, names_class=True)
            yield claim
        storage_class = classes.get(claim.request.storage_class)
        at_once = bool(claim.volume) or not (storage_class and storage_class.waits_for_consumer)
        if volume := _existing(claim, volumes, may_choose=at_once):
            volumes.remove(volume)
            yield from _bind(claim, volume)
        elif storage_class and storage_class.provisioner and not claim.volume:
            node = nodes.get(claim.selected_node)
            yield from _provision(claim, storage_class, node) if at_once or node else ()


def bind_reserved(step: ReserveVolume, catalog: Catalog) -> list[Entry]:
    return _bind(catalog.of(Claim)[step.claim], catalog.of(Volume)[step.volume])


def provision_selected(step: SelectNode, catalog: Catalog) -> list[Entry]:
    claim, node = catalog.of(Claim)[step.claim], catalog.node(step.node)
    return _provision(claim, catalog.of(StorageClass)[claim.request.storage_class], node)


def _existing(claim: Claim, volumes: list[Volume], *, may_choose: bool) -> Volume | None:
    usable = (
        each
        for each in volumes
        if each.is_reserved_for(claim) or (each.available and may_choose)
        if claim.volume in ("", each.key) and each.suits(claim.request)
    )
    return min(usable, key=lambda each: (each.available, each.size_bytes), default=None)


def _provision(claim: Claim, storage_class: StorageClass, node: Node | None) -> list[Entry]:
    request, name, reach = claim.request, f"pvc-{claim.uid}", storage_class.reach
    # A disk for one node is taken to serve that node's zone, as a cloud's disks do.
    if node and _ZONE in node.labels and not request.for_many_nodes:
        zone = NodeTerm((Requirement(_ZONE, "In", (node.labels[_ZONE],)),))
        reach &= Reach(((zone,),))
    volume = Volume(
        name,
        uid=name,
        resource_version="",
        storage_class=request.storage_class,
        size_bytes=request.size_bytes,
        access_modes=request.access_modes,
        volume_mode=request.volume_mode,
        reach=reach,
        driver=storage_class.provisioner,
    )
    return _bind(claim, volume)


def _bind(claim: Claim, volume: Volume) -> list[Entry]:
    taken = structs.replace(volume, claim=claim.key, claim_uid=claim.uid, available=False)
    bound = structs.replace(claim, volume=volume.key, bound=True)
    return [taken, bound]
