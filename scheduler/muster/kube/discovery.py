"""Asks the API server whether it serves a kind, such as one PodGroup dialect."""

from collections.abc import Sequence
from http import HTTPStatus

import msgspec

from muster.kube.client import ApiError, Client

CRDS_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


class Served(msgspec.Struct, frozen=True):
    """How a kind is served. Without a status subresource, status is written with the object."""

    has_status: bool
    api_version: str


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
    client: Client, group_version: str, plural: str, *, before: bool | None = None
) -> Served | None:
    """None means that the server says no. If it cannot say, a `KubeError` is raised.

    A 404 may come from a load balancer, so it is checked against the server's list of APIs, unless
    the kind was absent `before`. A kind that was served is gone only once that list agrees.
    """
    try:
        body = await client.request("GET", api_path(group_version))
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        if before is False or not await _is_listed(client, group_version):
            return None
        if before:
            raise
        # A CRD is listed before it is established, which it may never be.
        return await served(client, group_version, plural, before=False)
    names = {each.name for each in msgspec.json.decode(body, type=_ResourceList).resources or ()}
    return Served(f"{plural}/status" in names, group_version) if plural in names else None


async def first_served(
    client: Client, versions: Sequence[str], plural: str, *, before: str | None = None
) -> Served | None:
    """`before` is the version that was served when last asked, or empty if none was."""
    for version in versions:
        was_served = None if before is None else version == before
        if answer := await served(client, version, plural, before=was_served):
            return answer
    return None


async def _is_listed(client: Client, group_version: str) -> bool:
    groups = msgspec.json.decode(await client.request("GET", "/apis"), type=_GroupList).groups
    listed = {version.group_version for group in groups for version in group.versions}
    return group_version in {"v1", *listed}
