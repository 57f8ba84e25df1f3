"""Reads the ConfigMap `muster-status` for the command line."""

from muster.kube.reading import Reader, checked_namespace
from muster.kube.wire.tenant_status import CONFIG_MAP, TenantStatus, path_of
from muster.model.wire import Wire


class _List(Wire, frozen=True):
    items: list[TenantStatus] | None = None


async def read_section(reader: Reader, namespace: str, section: str) -> list[str]:
    """One text for each Muster, which the tenant may have forged. May raise `ForbiddenError`."""
    path = path_of(checked_namespace(namespace))
    status = await reader.fetch(path, TenantStatus, f"get the ConfigMap {CONFIG_MAP}")
    return status.texts(section) if status else []


async def read_everywhere(reader: Reader, section: str) -> dict[str, list[str]]:
    """The same, by namespace."""
    what, selector = f"list the ConfigMaps {CONFIG_MAP}", f"metadata.name={CONFIG_MAP}"
    found = await reader.fetch("/api/v1/configmaps", _List, what, fieldSelector=selector)
    return {each.metadata.namespace: each.texts(section) for each in (found and found.items) or ()}
