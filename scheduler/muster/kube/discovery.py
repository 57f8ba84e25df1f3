"""Asks the API server whether it serves a kind, such as one PodGroup dialect."""

from http import HTTPStatus

import msgspec

from muster.kube.client import ApiError, Client


class Served(msgspec.Struct, frozen=True):
    """How a kind is served. Without a status subresource, status is written with the object."""

    has_status: bool


class _Resource(msgspec.Struct):
    name: str


class _ResourceList(msgspec.Struct):
    resources: list[_Resource] | None = None


def api_path(group_version: str) -> str:
    """The root of an API such as `v1` or `batch/v1`."""
    return f"/apis/{group_version}" if "/" in group_version else f"/api/{group_version}"


async def served(client: Client, group_version: str, plural: str) -> Served | None:
    """None means that the server says no. If it cannot say, a `KubeError` is raised."""
    try:
        body = await client.request("GET", api_path(group_version))
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    names = {each.name for each in msgspec.json.decode(body, type=_ResourceList).resources or ()}
    return Served(has_status=f"{plural}/status" in names) if plural in names else None
