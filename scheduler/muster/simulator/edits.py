"""Reads the manifests of Nodes and Queues as changes to the live objects of the same names."""

from collections.abc import Iterator
from typing import Any

from muster.model.errors import listed, quoted
from muster.model.nodes import HOSTNAME
from muster.model.resources import PODS
from muster.simulator.controllers.operators.objects import Body, merged
from muster.simulator.manifests import Manifest

_CORDON = "node.kubernetes.io/unschedulable"
_KUBELETS_PODS = "110"
_NODE_FIELDS = {
    *("apiVersion", "kind", "metadata", "spec", "status"),
    *(f"spec.{key}" for key in ("unschedulable", "taints", "podCIDR", "podCIDRs", "providerID")),
}


def apply_edits(manifests: list[Manifest], live: list[Manifest]) -> Iterator[str]:
    """Makes each Node whole, in place. Yields a warning for each Queue that would lose fields."""
    known = {(each.kind, each.metadata["name"]): each.body for each in live}
    for each in manifests:
        old = known.get((each.kind, str(each.metadata.get("name"))))
        if (each.body["apiVersion"], each.kind) == ("v1", "Node") and each.metadata.get("name"):
            each.body.update(_edited_node(each, old) if old else _new_node(each))
            labels, spec = _mapping(each, "metadata", "labels"), _mapping(each, "spec")
            # A copy of another node's manifest still names that one.
            if not old and (HOSTNAME not in labels or ("Node", str(labels[HOSTNAME])) in known):
                each.metadata["labels"] = labels | {HOSTNAME: each.metadata["name"]}
            if not spec.get("unschedulable") and isinstance(taints := spec.get("taints"), list):
                spec["taints"] = [taint for taint in taints if not _is_cordon(taint)]
        elif old:
            each.body["status"] = old.get("status")  # It says since when a budget is spent.
            if lost := _lost_fields(old, each):
                yield f"{each.label} replaces the live one, and so loses its {listed(lost)}"


def _edited_node(manifest: Manifest, live: Body) -> Body:
    """What a whole Node leaves out is removed. Any other manifest is a merge patch."""
    is_dump = not manifest.metadata.keys().isdisjoint(("uid", "resourceVersion"))
    if is_dump or PODS in _offered(manifest):
        return {} if _offered(manifest) else {"status": live.get("status", {})}
    stated = [*manifest.body, *(f"spec.{key}" for key in _mapping(manifest, "spec"))]
    if unknown := [key for key in stated if key not in _NODE_FIELDS]:
        raise manifest.error(f"a Node has no field {quoted(unknown[0])}")
    return merged(merged(live, {"status": {"allocatable": _offered(manifest)}}), manifest.body)


def _new_node(manifest: Manifest) -> Body:
    if not (offered := _offered(manifest)):
        raise manifest.error(
            "the cluster has no Node of this name, and a new one needs status.allocatable"
        )
    allocatable = {PODS: _KUBELETS_PODS} | offered
    return {"status": _mapping(manifest, "status") | {"allocatable": allocatable}}


def _lost_fields(live: Body, manifest: Manifest) -> list[str]:
    stated = _mapping(manifest, "spec")
    return [
        f"spec.{key}" for key, value in live.get("spec", {}).items() if value and key not in stated
    ]


def _offered(node: Manifest) -> dict[str, Any]:
    return _mapping(node, "status", "allocatable") or _mapping(node, "status", "capacity")


def _is_cordon(taint: object) -> bool:
    """The node controller removes this taint from a node that is uncordoned."""
    return isinstance(taint, dict) and taint.get("key") == _CORDON


def _mapping(manifest: Manifest, *path: str) -> dict[str, Any]:
    value = manifest.body
    for depth, key in enumerate(path, start=1):
        if not isinstance(value := value.get(key, {}), dict):
            raise manifest.error(f"its {'.'.join(path[:depth])} is not a mapping")
    return value
