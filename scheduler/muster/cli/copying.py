"""Takes the read-only copy of a live cluster that `explain` and `simulate` plan on."""

import gc
import time

from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.reading import Reader
from muster.kube.schedulers import Scheduler, stored_history
from muster.model.errors import InputError
from muster.simulator.cluster_copy import ClusterCopy, with_pods_to_come
from muster.state.events import Event, PodUpdated

_STORAGE = tuple(
    kind
    for kind in kinds.BUILT_IN
    if kind.name.startswith("PersistentVolume") or kind.api_version.startswith("storage.")
)


def published_config(scheduler: Scheduler) -> Config:
    try:
        config = Config.parse(scheduler.published.config)
        Framework(config)
    except InputError as error:
        raise InputError(f"the config of {scheduler} cannot be used here: {error}") from error
    return config


async def read_objects(
    reader: Reader, scheduler: Scheduler | None, *, storage: bool = False
) -> list[Event]:
    """Raises if any kind is unreadable, since a plan without that kind could be silently wrong."""
    objects: list[Event] = []
    for kind in (*kinds.BUILT_IN, *kinds.CUSTOM):
        if kind not in _STORAGE:
            objects += await reader.events(kind)
    objects = with_pods_to_come(objects)
    pods = (event.pod for event in objects if isinstance(event, PodUpdated))
    if storage or any(pod.shape.claims and not pod.node for pod in pods):
        for kind in _STORAGE:
            objects += await reader.events(kind)
    return [*objects, *(await stored_history(reader, scheduler) if scheduler else ())]


def copy_of(
    objects: list[Event], config: Config, names: tuple[str, ...], timeout_seconds: float
) -> ClusterCopy:
    gc.set_threshold(50_000, 20, 20)  # Each plan builds a whole state, which sets off collections.
    deadline = time.monotonic() + timeout_seconds
    return ClusterCopy(objects, config, names, time.time(), lambda: deadline - time.monotonic())
