"""The stored usage history. Every later release must read version 1: see docs/queues.md."""

from collections.abc import Mapping
from typing import Annotated, TypeAlias

import msgspec

from muster.framework import Tenant
from muster.model.queues import GPU_PARTS
from muster.model.resources import CPU, GPU, Resources
from muster.model.wire import Versioned, read_versioned

History: TypeAlias = Mapping[Tenant, Mapping[str, float]]

# A ConfigMap holds 1 MiB, and may have to keep an unreadable history beside this one.
LARGEST_BYTES = 400 * 1024

KEY = "usage.json"
_VERSION = 1
# Stored amounts are in the units of a manifest, so that they outlive a change to ours.
_PARTS = {CPU: 1000, GPU: GPU_PARTS}

_Amount: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class _Tenant(msgspec.Struct):
    queue: str
    namespace: str
    use: dict[str, _Amount]


class _Document(Versioned, frozen=True):
    at: _Amount
    tenants: list[_Tenant]


def config_map_of(lease_name: str) -> str:
    return f"{lease_name}-usage"


def read_history(text: str) -> tuple[History, float]:
    """Each tenant's past use, and the time at which it was measured."""
    document = read_versioned(text, _Document, _VERSION)
    history = {
        Tenant(each.queue, each.namespace): {k: v * _PARTS.get(k, 1) for k, v in each.use.items()}
        for each in document.tenants
    }
    return history, document.at


def write_history(history: History, at: float, capacity: Resources) -> tuple[str, int]:
    """The JSON text, and how many tenants did not fit. The smallest shares are left out first."""

    def share(tenant: Tenant) -> float:
        past = history[tenant]
        return max((past[k] / capacity[k] for k in past if capacity.get(k)), default=0.0)

    document = _Document(_VERSION, round(at, 3), [])
    bytes_left = LARGEST_BYTES - len(msgspec.json.encode(document))
    for tenant in sorted(history, key=share, reverse=True):
        use = {k: float(f"{v / _PARTS.get(k, 1):.6g}") for k, v in history[tenant].items() if v > 0}
        entry = _Tenant(tenant.queue, tenant.namespace, use)
        bytes_left -= len(msgspec.json.encode(entry)) + 1
        if bytes_left < 0:
            break
        document.tenants.append(entry)
    return msgspec.json.encode(document).decode(), len(history) - len(document.tenants)
