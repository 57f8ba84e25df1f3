"""Reads, for a command, the usage that an installation has stored in its ConfigMaps."""

from muster.kube.reading import Reader
from muster.kube.schedulers import Scheduler
from muster.kube.wire import gpu_hours, usage
from muster.kube.wire.config_maps import ConfigMap, config_map_path
from muster.model.errors import InputError
from muster.model.usage import UsageHistory
from muster.state.events import HistoryLoaded


async def stored_history(reader: Reader, scheduler: Scheduler) -> list[HistoryLoaded]:
    name = usage.config_map_of(scheduler.name)
    path = config_map_path(scheduler.namespace, name)
    try:
        stored = await reader.fetch(path, ConfigMap, f"get the ConfigMap {name}")
        text = stored.data.get(usage.KEY) if stored else None
        return [HistoryLoaded(*usage.read_history(text))] if text else []
    except InputError as error:
        reader.gaps.append(f"fair shares leave out the usage history: {error}")
        return []


async def stored_gpu_hours(reader: Reader, namespace: str, lease_name: str) -> UsageHistory | None:
    name = gpu_hours.config_map_of(lease_name)
    what = f"the ConfigMap {name} in {namespace}"
    path = config_map_path(namespace, name)
    stored = await reader.fetch(path, ConfigMap, f"get {what}")
    text = stored.data.get(gpu_hours.KEY) if stored else None
    try:
        return None if text is None else gpu_hours.read_gpu_hours(text)
    except InputError as error:
        raise InputError(f"cannot read {what}: {error}") from error
