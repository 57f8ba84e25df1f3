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


class _Version(msgspec.Struct, rename="camel"):
    group_version: str


class _Group(msgspec.Struct):
    versions: list[_Version]


class _GroupList(msgspec.Struct):
    groups: list[_Group]


def api_path(group_version: str) -> str:
    """The root of an API such as `v1` or `batch/v1`."""
    return f"/apis/{group_version}" if "/" in group_version else f"/api/{group_version}"


async def served(
    client: Client, group_version: str, plural: str, *, was_absent: bool = False
) -> Served | None:
    """None means that the server says no. If it cannot say, a `KubeError` is raised.

    A 404 may come from a load balancer, so it counts only if the server's list of APIs agrees.
    `was_absent` saves that second request where a 404 would be no news.
    """
    try:
        body = await client.request("GET", api_path(group_version))
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND and (
            was_absent or not await _is_listed(client, group_version)
        ):
            return None
        raise
    names = {each.name for each in msgspec.json.decode(body, type=_ResourceList).resources or ()}
    return Served(has_status=f"{plural}/status" in names) if plural in names else None


async def _is_listed(client: Client, group_version: str) -> bool:
    groups = msgspec.json.decode(await client.request("GET", "/apis"), type=_GroupList).groups
    listed = {version.group_version for group in groups for version in group.versions}
    return group_version in {"v1", *listed}
