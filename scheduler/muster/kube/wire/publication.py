"""What a scheduler publishes of itself. Later releases must read version 1: see docs/cli.md."""

from typing import Any

import msgspec

from muster.kube.wire.common import Wire
from muster.model.errors import InputError

# The same in every namespace, since RBAC can limit a cluster-wide list to one name and not to a
# label. It has one key for each Lease.
CONFIG_MAP = "muster-schedulers"
HEARTBEAT_SECONDS = 10
VERSION = 1


class _Versioned(Wire, frozen=True):
    version: int


class Publication(_Versioned, frozen=True):
    """Later versions may add fields, but change none."""

    scheduler_names: tuple[str, ...]
    config: dict[str, Any]
    identity: str
    leader_elect: bool
    # A sign of life, for a scheduler that has no Lease to give one. None once it has stopped.
    renewed_at: float | None = None
    user: str = ""  # Who it is to the API server, if that would say.
    groups: tuple[str, ...] = ()


def read_publication(text: str) -> Publication:
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise InputError(f"it has version {version}, and this release reads {VERSION}")
        return msgspec.json.decode(text, type=Publication)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"it is damaged: {error}") from error
