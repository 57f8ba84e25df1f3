"""The record that a leader publishes. Later releases must read version 1: see docs/cli.md."""

from typing import Any

from muster.model.wire import Versioned, read_versioned

# The name is the same in every namespace, since RBAC can limit a cluster-wide list to one name but
# not to a label. The ConfigMap has one key for each Lease.
CONFIG_MAP = "muster-schedulers"
HEARTBEAT_SECONDS = 10
VERSION = 1


class Publication(Versioned, frozen=True):
    """Later versions may add fields, but change none."""

    scheduler_names: tuple[str, ...]
    config: dict[str, Any]
    identity: str
    leader_elect: bool
    # The heartbeat of a scheduler that runs without a Lease. None once that scheduler has stopped.
    renewed_at: float | None = None
    user: str = ""  # The scheduler's user name, if the API server revealed it.
    groups: tuple[str, ...] = ()
    # For a command line that lacks the scheduler's own plugins. The first release leaves it out.
    missing_policies: tuple[str, ...] | None = None
    config_refusal: str = ""  # Why `config` is not what the leader's file now holds.


def read_publication(text: str) -> Publication:
    return read_versioned(text, Publication, VERSION)
