"""An allocation as the API server stores it."""

from typing import Any
from uuid import NAMESPACE_URL, uuid5

import msgspec

from muster.model.selectors import NodeTerm, Requirement
from muster_plugins.devices.entries import Allocation, NodeSelection, ResourceClaim


def allocation_status(claim: ResourceClaim, allocation: Allocation) -> dict[str, Any]:
    """The value of the claim's `status.allocation`."""
    requests = {each.name: each for each in claim.spec.alternatives}
    results = []
    for position, result in enumerate(allocation.results):
        driver, pool, device = result.device
        written: dict[str, Any] = {
            "request": result.request,
            "driver": driver,
            "pool": pool,
            "device": device,
            "adminAccess": result.admin_access,
            "tolerations": [msgspec.to_builtins(t) for t in requests[result.request].tolerations],
        }
        if result.consumed is not None:
            written["shareID"] = str(uuid5(NAMESPACE_URL, f"{claim.key}/{claim.uid}/{position}"))
            written["consumedCapacity"] = {name: _quantity(n) for name, n in result.consumed}
        results.append(_set(written))
    config = [
        _set({"source": each.source, "requests": list(each.requests)})
        | {"opaque": msgspec.json.decode(each.opaque)}
        for each in allocation.config
    ]
    devices = _set({"results": results, "config": config})
    return {"devices": devices} | _set({"nodeSelector": _node_selector(allocation.nodes)})


def _node_selector(nodes: NodeSelection) -> dict[str, Any] | None:
    own = NodeTerm(match_fields=(Requirement("metadata.name", "In", (nodes.name,)),))
    if (terms := (own,) if nodes.name else nodes.terms) is None:
        return None
    written = msgspec.json.decode(msgspec.json.encode(terms))
    return {
        "nodeSelectorTerms": [
            {field: list(map(_set, each)) for field, each in _set(term).items()} for term in written
        ]
    }


def _quantity(milli: int) -> str:
    if milli % 1000:
        return f"{milli}m"
    units, suffix = milli // 1000, ""
    for larger in ("Ki", "Mi", "Gi", "Ti", "Pi"):
        if not units or units % 1024 or not units % 1000:
            break
        units, suffix = units // 1024, larger
    return f"{units}{suffix}"


def _set(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
