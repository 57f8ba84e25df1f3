"""Plays the volume controllers and every provisioner, all of which succeed at once."""

import copy
from collections.abc import Iterable, Iterator

from msgspec import structs

from muster.framework import Catalog
from muster.model.nodes import Node
from muster.model.selectors import NodeTerm, Requirement
from muster.model.steps import ReserveVolume
from muster.model.storage import Claim, Reach, StorageClass, Volume
from muster.simulator.manifests import Manifest
from muster.state.events import EntryUpdated, Event, NodeUpdated

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_ZONE = "topology.kubernetes.io/zone"


def ephemeral_claims(pod: Manifest) -> Iterator[Manifest]:
    """The claims that Kubernetes makes from the templates in a pod that is known to be readable."""
    name = pod.metadata["name"]
    owner = {"kind": "Pod", "name": name, "uid": pod.metadata["uid"], "controller": True}
    for volume in pod.body["spec"].get("volumes", ()):
        match volume:
            case {"ephemeral": {"volumeClaimTemplate": {"spec": dict()} as template}}:
                claim = Manifest(pod.source, copy.deepcopy(template))
                claim.body["kind"] = "PersistentVolumeClaim"
                claim.metadata.update(
                    name=f"{name}-{volume.get('name', '')}",
                    namespace=pod.metadata["namespace"],
                    uid=f"{owner['uid']}/{volume.get('name', '')}",
                    ownerReferences=[owner],
                )
                yield claim
            case {"ephemeral": _}:
                raise pod.error("an ephemeral volume has no volumeClaimTemplate.spec")


def default_class(manifests: Iterable[Manifest]) -> str:
    """The storage class of a claim that names none."""
    for each in manifests:
        match each.kind, each.body.get("metadata"):
            case "StorageClass", {"name": str(name), "annotations": dict(annotations)}:
                if annotations.get(_DEFAULT_CLASS) == "true":
                    return name
    return ""


def bind_at_start(objects: list[Event]) -> Iterator[Event]:
    """What becomes of the claims that do not wait for a scheduler."""
    nodes = {each.node.name: each.node for each in objects if isinstance(each, NodeUpdated)}
    entries = [each.entry for each in objects if isinstance(each, EntryUpdated)]
    classes = {each.key: each for each in entries if isinstance(each, StorageClass)}
    volumes = [each for each in entries if isinstance(each, Volume)]
    unbound = [each for each in entries if isinstance(each, Claim) and not each.bound]
    # Those that name their volume go first, so that no other claim takes it.
    for claim in sorted(unbound, key=lambda each: not each.volume):
        storage_class = classes.get(claim.request.storage_class)
        at_once = bool(claim.volume) or not (storage_class and storage_class.waits_for_consumer)
        if volume := _existing(claim, volumes, may_choose=at_once):
            volumes.remove(volume)
            yield from _bind(claim, volume)
        elif storage_class and storage_class.provisioner and not claim.volume:
            node = nodes.get(claim.selected_node)
            yield from _provision(claim, storage_class, node) if at_once or node else ()


def bind_reserved(step: ReserveVolume, catalog: Catalog) -> list[Event]:
    return _bind(catalog.of(Claim)[step.claim], catalog.of(Volume)[step.volume])


def provision_for(claim_key: str, node: Node, catalog: Catalog) -> list[Event]:
    claim = catalog.of(Claim)[claim_key]
    return _provision(claim, catalog.of(StorageClass)[claim.request.storage_class], node)


def _existing(claim: Claim, volumes: list[Volume], *, may_choose: bool) -> Volume | None:
    usable = (
        each
        for each in volumes
        if each.is_reserved_for(claim) or (each.available and may_choose)
        if claim.volume in ("", each.key) and each.suits(claim.request)
    )
    return min(usable, key=lambda each: (each.available, each.size_bytes), default=None)


def _provision(claim: Claim, storage_class: StorageClass, node: Node | None) -> list[Event]:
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


def _bind(claim: Claim, volume: Volume) -> list[Event]:
    taken = structs.replace(volume, claim=claim.key, claim_uid=claim.uid, available=False)
    bound = structs.replace(claim, volume=volume.key, bound=True)
    return [EntryUpdated(taken), EntryUpdated(bound)]
