"""Device claims as the scheduler would see them, from what the caller may read."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from muster.cli.copying import device_kinds, published_config
from muster.cli.options import load_framework
from muster.cli.standby import settle_with
from muster.framework import Framework
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader
from muster.kube.schedulers import find_schedulers
from muster.model.catalog import KindAccess
from muster.model.errors import InputError
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.state.events import EntryUpdated, Event, NodeUpdated, PodUpdated
from muster.state.state import State
from muster.state.views import Views


class Devices(NamedTuple):
    framework: Framework  # Its config says which devices count as GPUs.
    objects: list[Event]
    refused: list[str]  # The kinds that the caller may not list in all namespaces.

    def on(self, nodes: Iterable[Node], pods: Iterable[Pod] = ()) -> Views:
        """A standby's view of these nodes, with those of the pods that have claims."""
        claimants = [pod for pod in pods if pod.shape.device_claims]
        state = State(self.framework, {pod.scheduler_name for pod in claimants})
        events = *self.objects, *map(NodeUpdated, nodes), *map(PodUpdated, claimants)
        return settle_with(state, events)


async def read_devices(reader: Reader, fallback: str | None = None) -> Devices:
    """Of a kind that is refused, it takes the objects in the namespace `fallback`."""
    framework, objects, refused = load_framework(None), list[Event](), []
    for kind in device_kinds(framework):
        try:
            objects += await reader.events(kind, EVERYWHERE)
        except ForbiddenError:
            refused.append(str(kind))
            with suppress(ForbiddenError):
                objects += (
                    await reader.events(kind, fallback) if fallback and kind.namespaced else ()
                )
    if any(map(is_device_object, objects)):
        for scheduler in (await find_schedulers(reader, None, asks_leases=False)).current[:1]:
            try:
                framework = Framework(published_config(scheduler))
            except InputError as error:
                reader.gaps.append(f"devices are counted as by default, as {error}")
    return Devices(framework, objects, refused)


def is_device_object(event: Event) -> bool:
    """The other events only say that a kind is not served."""
    return isinstance(event, EntryUpdated) and not isinstance(event.entry, KindAccess)
