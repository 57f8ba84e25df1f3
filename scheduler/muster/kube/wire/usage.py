"""The stored form of past use. Every later release must read version 1: see docs/queues.md."""

from collections.abc import Mapping
from typing import Annotated, TypeAlias

import msgspec

from muster.framework import Tenant
from muster.model.errors import InputError
from muster.model.queues import GPU_PARTS
from muster.model.resources import CPU, GPU, Resources

History: TypeAlias = Mapping[Tenant, Mapping[str, float]]

# A ConfigMap holds 1 MiB, and may have to keep an unreadable history beside this one.
LARGEST_BYTES = 400 * 1024

_VERSION = 1
# Stored amounts are in the units of a manifest, so that they outlive a change to ours.
_PARTS = {CPU: 1000, GPU: GPU_PARTS}

_Amount: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class _Versioned(msgspec.Struct):
    version: int


class _Tenant(msgspec.Struct):
    queue: str
    namespace: str
    use: dict[str, _Amount]


class _Document(_Versioned):
    at: _Amount
    tenants: list[_Tenant]


def read_history(text: str) -> tuple[History, float]:
    """Each tenant's past use, and the time that it is for."""
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != _VERSION:
            raise InputError(f"it has version {version}, and this release reads {_VERSION}")
        document = msgspec.json.decode(text, type=_Document)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"it is damaged: {error}") from error
    history = {
        Tenant(each.queue, each.namespace): {k: v * _PARTS.get(k, 1) for k, v in each.use.items()}
        for each in document.tenants
    }
    return history, document.at


def write_history(history: History, at: float, capacity: Resources) -> tuple[str, int]:
    """The text, and how many tenants had no room in it. Those with the least share are left out."""

    def share(tenant: Tenant) -> float:
        past = history[tenant]
        return max((past[k] / capacity[k] for k in past if capacity.get(k)), default=0.0)

    document = _Document(_VERSION, round(at, 3), [])
    room = LARGEST_BYTES - len(msgspec.json.encode(document))
    for tenant in sorted(history, key=share, reverse=True):
        use = {k: float(f"{v / _PARTS.get(k, 1):.6g}") for k, v in history[tenant].items() if v > 0}
        entry = _Tenant(tenant.queue, tenant.namespace, use)
        room -= len(msgspec.json.encode(entry)) + 1
        if room < 0:
            break
        document.tenants.append(entry)
    return msgspec.json.encode(document).decode(), len(history) - len(document.tenants)
