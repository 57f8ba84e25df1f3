"""Sends the patches of a pre-bind step, or of its undo."""

from typing import TypeAlias

from muster.framework import Patch
from muster.kube.client import Client
from muster.kube.discovery import api_path
from muster.kube.writes import merge, version_of

Versions: TypeAlias = dict[tuple[str, str, str], str]  # Of the objects that a step has patched.


async def send_patches(client: Client, patches: list[Patch], versions: Versions) -> None:
    """Records each new version. A patch that states a version uses the recorded one instead."""
    for patch in patches:
        body, metadata = patch.body, patch.body.get("metadata", {})
        if "resourceVersion" in metadata and patch.target in versions:
            body = {**body, "metadata": metadata | {"resourceVersion": versions[patch.target]}}
        versions[patch.target] = version_of(await merge(client, _path(patch), body))


def _path(patch: Patch) -> str:
    namespace, _, name = patch.key.rpartition("/")
    parts = (namespace and f"namespaces/{namespace}", patch.plural, name, patch.subresource)
    return "/".join((api_path(patch.api_version), *filter(None, parts)))
