"""Works out gangs from owners for the commands, where the scheduler has published that it does."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from muster.cli.copying import published_config
from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.reading import Reader, kind_named
from muster.kube.schedulers import find_schedulers
from muster.model.catalog import Job
from muster.model.errors import InputError
from muster.model.gangs import Dialect
from muster.model.owners import KindAccess, OwnerObject, record_of
from muster.model.pods import Pod
from muster.state.events import EntryUpdated, Event, PodUpdated
from muster.state.state import State
from muster.state.views import Views


class Owners(NamedTuple):
    config: Config
    scheduler_names: set[str]
    objects: list[Event]  # The owners, and the Jobs between them and their pods.

    def views(self, pods: Iterable[Pod]) -> Views:
        state = State(Framework(self.config), self.scheduler_names)
        ours = (PodUpdated(pod) for pod in pods if pod.scheduler_name in self.scheduler_names)
        for event in (*self.objects, *ours):
            state.apply(event, now=0.0)
        return state.views

    def as_members(self, pods: Sequence[Pod]) -> list[Pod]:
        """The pods, each with the gang that its owner gives it."""
        known = self.views(pods).pods
        return [
            structs.replace(pod, membership=known[pod.uid].membership)
            if known.get(pod.uid, pod).gang_key.dialect is Dialect.OWNER
            else pod
            for pod in pods
        ]


async def read_owners(
    reader: Reader, pods: Sequence[Pod], scope: str, home: str | None = None
) -> Owners | None:
    """None unless some of these pods go to a Muster that runs with `--gangs-from-owners`."""
    schedulers = await find_schedulers(reader, home, asks_leases=False)
    config, names = Config().with_gangs_from_owners(), set[str]()
    for scheduler in filter(lambda each: each.gangs_from_owners, schedulers.current):
        names.update(scheduler.published.scheduler_names)
        try:
            config = published_config(scheduler)
        except InputError as error:
            reader.gaps.append(f"only the built-in kinds of owner were read, as {error}")
    if schedulers.blind_spot:  # A tenant may not read the config, but its bound pods tell.
        names.update(pod.scheduler_name for pod in pods if record_of(pod))
    if not any(pod.scheduler_name in names and not pod.membership for pod in pods):
        return None
    wanted = [kind for kind in kinds.watched(Framework(config)) if kind.owns_pods]
    return Owners(config, names, await reader.permitted_events([*wanted, kind_named("Job")], scope))


def with_members(objects: list[Event], config: Config, names: Iterable[str]) -> list[Event]:
    """A copy's objects, in which the pods have the gangs that their owners give them."""
    if not config.gangs_from_owners:
        return objects
    entries = (each for each in objects if isinstance(each, EntryUpdated))
    owners = [each for each in entries if isinstance(each.entry, OwnerObject | KindAccess | Job)]
    pods = [each.pod for each in objects if isinstance(each, PodUpdated)]
    members = iter(Owners(config, set(names), [*owners]).as_members(pods))
    return [PodUpdated(next(members)) if isinstance(e, PodUpdated) else e for e in objects]
