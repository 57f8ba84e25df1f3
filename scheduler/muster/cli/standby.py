"""The gangs that some pods make, as a standby would see them, from what the caller may read."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from muster.cli.copying import published_config
from muster.cli.options import load_framework
from muster.framework import Framework
from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader, kind_named
from muster.kube.schedulers import Schedulers, find_schedulers
from muster.model.errors import InputError
from muster.model.owners import record_of
from muster.model.pods import Pod
from muster.state.events import Event, PodUpdated
from muster.state.state import State
from muster.state.views import Views

SIZES = (*kinds.POD_GROUPS.values(), kind_named("Job"))


_NAMES_A_GANG = re.compile(r"\bGang \S+/")


class Owners(NamedTuple):
    framework: Framework  # It knows the owner kinds.
    pods: list[Pod]  # Those that name no gang, and whose scheduler makes gangs from owners.
    objects: list[Event]


async def read_owners(
    reader: Reader, pods: list[Pod], scope: str, home: str | None = None, *, always: bool = False
) -> Owners:
    """Unless `always`, owners are read only if they may make a gang of any of these pods."""
    unnamed = [pod for pod in pods if not pod.membership and (pod.owners or pod.labels)]
    framework, names = load_framework(None, gangs_from_owners=True), set[str]()
    schedulers = (
        await find_schedulers(reader, home, asks_leases=False) if unnamed else Schedulers([])
    )
    for scheduler in filter(lambda each: each.gangs_from_owners, schedulers.current):
        names.update(scheduler.published.scheduler_names)
        try:
            framework = Framework(published_config(scheduler))
        except InputError as error:
            reader.gaps.append(f"only the built-in kinds of owner were read, as {error}")
    if schedulers.blind_spot:  # A tenant may not read the config, but its pods tell.
        names.update(pod.scheduler_name for pod in unnamed if _shows_a_gang(pod))
    owned = [pod for pod in unnamed if pod.scheduler_name in names]
    wanted = owner_kinds(framework) if owned or always else []
    return Owners(framework, owned, await reader.permitted_events(wanted, scope))


async def read_gangs(reader: Reader, pods: list[Pod], sizes: list[Event], owners: Owners) -> Views:
    """`sizes` are the objects of the kinds in `SIZES`."""
    members = [*(pod for pod in pods if pod.membership), *owners.pods]
    # Whoever schedules a gang that its pods name, it counts.
    state = State(owners.framework, {pod.scheduler_name for pod in members})
    members.sort(key=lambda pod: pod.created)
    views = settle_with(state, (*sizes, *owners.objects, *map(PodUpdated, members)))
    if any(views.outline(gang, with_holds=False).tree for gang in views.gangs()):
        settle_with(state, await quietly(reader, (kinds.NODE, kinds.TOPOLOGY), EVERYWHERE))
    return views


def owner_kinds(framework: Framework | None = None) -> list[kinds.Kind]:
    """By default, the built-in ones."""
    framework = framework or load_framework(None, gangs_from_owners=True)
    return [kind for kind in kinds.watched(framework) if kind.owns_pods]


async def quietly(reader: Reader, wanted: Iterable[kinds.Kind], scope: str) -> list[Event]:
    """The events of kinds that only add detail, so that a missing right is no news."""
    events: list[Event] = []
    for kind in wanted:
        with suppress(ForbiddenError):
            events += await reader.events(kind, scope)
    return events


def _shows_a_gang(pod: Pod) -> bool:
    return bool(record_of(pod) or (pod.unscheduled and _NAMES_A_GANG.search(pod.unscheduled[1])))


def settle_with(state: State, events: Iterable[Event], now: float = 0.0) -> Views:
    for event in events:
        state.apply(event, now)
    state.settle(now)
    return state.views
