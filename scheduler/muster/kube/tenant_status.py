"""Reads the ConfigMap `muster-status` for the command line."""

from muster.kube.reading import EVERYWHERE, Reader, checked_namespace
from muster.kube.wire.config_maps import ConfigMap
from muster.kube.wire.tenant_status import (
    CONFIG_MAP,
    LIST_PARAMS,
    LIST_PATH,
    Page,
    path_of,
    texts_of,
)


async def read_section(reader: Reader, namespace: str, section: str) -> list[str]:
    """One text for each Muster, which the tenant may have forged. May raise `ForbiddenError`."""
    path = path_of(checked_namespace(namespace))
    status = await reader.fetch(path, ConfigMap, f"get the ConfigMap {CONFIG_MAP}")
    return texts_of(status, section) if status else []


async def read_sections(reader: Reader, scope: str, section: str) -> dict[str, list[str]]:
    """The same by namespace, for one namespace or for all."""
    if scope != EVERYWHERE:
        return {scope: await read_section(reader, scope, section)}
    what, params = f"list the ConfigMap {CONFIG_MAP} in all namespaces", dict(LIST_PARAMS)
    found: dict[str, list[str]] = {}
    while params.get("continue") != "":
        if (page := await reader.fetch(LIST_PATH, Page, what, **params)) is None:
            break
        found |= {each.metadata.namespace: texts_of(each, section) for each in page.items or ()}
        params["continue"] = page.metadata.token
    return found
