"""Reads the ConfigMap `muster-status` for the command line."""

from muster.kube.reading import Reader, checked_namespace
from muster.kube.wire.tenant_status import CONFIG_MAP, TenantStatus, path_of


async def read_section(reader: Reader, namespace: str, section: str) -> list[str]:
    """One text for each Muster, which the tenant may have forged. May raise `ForbiddenError`."""
    path = path_of(checked_namespace(namespace))
    status = await reader.fetch(path, TenantStatus, f"get the ConfigMap {CONFIG_MAP}")
    return status.texts(section) if status else []
