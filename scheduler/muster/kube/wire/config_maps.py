"""A ConfigMap, in which Muster stores all that has no object of its own."""

from muster.model.wire import Metadata, Wire


class ConfigMap(Wire, frozen=True):
    metadata: Metadata
    data: dict[str, str] = {}


def config_map_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps/{name}"
