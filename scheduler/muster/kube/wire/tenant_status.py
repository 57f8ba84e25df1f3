"""The ConfigMap in which Muster tells a namespace of its own work.

Its tenant can edit it, so nothing is ever decided from it. It has one key for each section and
Lease. The name is the same in every namespace, since RBAC can limit a right to one name.
"""

import msgspec

from muster.kube.wire.config_maps import ConfigMap, config_map_path
from muster.model.limits import NAME_LENGTH
from muster.model.wire import Wire

CONFIG_MAP = "muster-status"
LIST_PATH = "/api/v1/configmaps"
# Pages are small, since a tenant can fill its ConfigMap with a megabyte.
LIST_PARAMS = {"fieldSelector": f"metadata.name={CONFIG_MAP}", "limit": "16"}


class _ListMetadata(Wire, frozen=True):
    token: str = msgspec.field(default="", name="continue")


class Page(Wire, frozen=True):
    metadata: _ListMetadata
    items: list[ConfigMap] | None = None


def key_of(section: str, lease: str) -> str:
    return f"{section}.{lease}"[: NAME_LENGTH.most]


def path_of(namespace: str) -> str:
    return config_map_path(namespace, CONFIG_MAP)


def texts_of(status: ConfigMap, section: str) -> list[str]:
    """What each Muster has written in one section."""
    return [text for key, text in status.data.items() if key.startswith(f"{section}.")]
