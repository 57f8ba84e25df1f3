"""Reads and writes the scheduler's ConfigMaps.

They are created by server-side apply, since RBAC can limit that to one name, and a POST it cannot.
"""

from http import HTTPStatus

import msgspec

from muster.kube.client import APPLY_PATCH, ApiError, Client
from muster.kube.wire.config_maps import ConfigMap, config_map_path

_READ_SECONDS = 5
_LONGEST_MANAGER = 128


async def read(client: Client, namespace: str, name: str) -> ConfigMap | None:
    path = config_map_path(namespace, name)
    try:
        body = await client.request("GET", path, timeout_seconds=_READ_SECONDS)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    return msgspec.json.decode(body, type=ConfigMap)


async def create(client: Client, namespace: str, name: str) -> ConfigMap:
    """An apply takes no precondition, so this one carries no data.

    It has a manager of its own, or it would remove the data that an earlier release has applied.
    """
    path, params = config_map_path(namespace, name), {"fieldManager": "muster-store"}
    created = await client.request(
        "PATCH", path, _manifest(name), content_type=APPLY_PATCH, params=params
    )
    return msgspec.json.decode(created, type=ConfigMap)


async def write_key(
    client: Client, namespace: str, name: str, key: str, text: str | None, *, timeout_seconds: float
) -> None:
    """None removes the key. Each key has a manager of its own, so the others stay as they are."""
    await client.request(
        "PATCH",
        config_map_path(namespace, name),
        _manifest(name) | {"data": {} if text is None else {key: text}},
        content_type=APPLY_PATCH,
        params={"fieldManager": f"muster/{key}"[:_LONGEST_MANAGER], "force": "true"},
        timeout_seconds=timeout_seconds,
    )


def _manifest(name: str) -> dict[str, object]:
    metadata = {"name": name, "labels": {"app.kubernetes.io/name": "muster"}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
