"""`muster get gangs`: the gangs as a standby would count them, and what their pods say."""

from collections import Counter
from enum import StrEnum

from msgspec import Struct

from muster.cli.options import load_framework
from muster.cli.owned_gangs import read_owners
from muster.cli.terminal import print_table, warn
from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, Reader, kind_named
from muster.model.gangs import Dialect
from muster.state.events import PodUpdated
from muster.state.state import State
from muster.state.views import Gang, GangStatus, Members, Stage, Views

_JOB = kind_named("Job")


class GangState(StrEnum):
    EMPTY = "Empty"
    WAITING = "Waiting"
    STARTING = "Starting"
    RUNNING = "Running"
    BELOW_QUORUM = "BelowQuorum"
    FINISHED = "Finished"


class GangEntry(Struct, frozen=True):
    namespace: str
    name: str
    dialect: Dialect
    schedulers: list[str]
    state: GangState
    quorum: int | None
    members: int
    pending: int
    bound: int
    running: int
    succeeded: int
    failed: int
    reason: str | None
    message: str | None


class GangReport(Struct, frozen=True):
    namespace: str | None  # None for all of them.
    gangs: list[GangEntry]

    def print_tables(self) -> None:
        if not self.gangs:
            warn(f"no gangs in the namespace {self.namespace}" if self.namespace else "no gangs")
            return
        headings = ("NAMESPACE", "NAME", "DIALECT", "MEMBERS", "BOUND", "QUORUM", "STATE", "CAUSE")
        first = 1 if self.namespace else 0
        print_table(headings[first:], (_row(gang)[first:] for gang in self.gangs))


async def list_gangs(reader: Reader, namespace: str | None, *, all_namespaces: bool) -> GangReport:
    scope = EVERYWHERE if all_namespaces else namespace or reader.namespace
    pods = await reader.pods(scope)
    members = [pod for pod in pods if pod.membership]
    sizes = await reader.permitted_events([*kinds.POD_GROUPS.values(), _JOB], scope)
    # No object says which names the service answers to, so every scheduler's gangs count.
    state = State(load_framework(None), {pod.scheduler_name for pod in members})
    for event in (*sizes, *map(PodUpdated, members)):
        state.apply(event, now=0.0)
    views = state.views
    gangs = [(g, views) for g in views.gangs() if not (g.is_plain_pod or _sizes_another(views, g))]
    if owners := await read_owners(reader, pods, scope):
        views = owners.views(pods)
        gangs += ((gang, views) for gang in views.gangs() if gang.is_owned and gang.members.all)
    gangs.sort(key=lambda each: each[0].key)
    return GangReport(scope or None, [_entry(gang, views.status(gang)) for gang, views in gangs])


def _sizes_another(views: Views, gang: Gang) -> bool:
    """Whether it is only a PodGroup that gives its size to pods with Muster's own key."""
    user = views.gang(gang.key._replace(dialect=Dialect.MUSTER))
    if gang.members.all or user is None:
        return False
    return views.status(user).pod_group is gang.pod_group


def _entry(gang: Gang, status: GangStatus) -> GangEntry:
    members = gang.members
    reason, message = _cause(members)
    return GangEntry(
        gang.key.namespace,
        gang.key.name,
        gang.key.dialect,
        sorted({pod.scheduler_name for pod in members.all.values()}),
        _state(members, status),
        status.minimum,
        members=len(members.all),
        pending=len(members.pending) + members.count(Stage.GATED),
        bound=len(members.bound),
        running=members.running,
        succeeded=members.count(Stage.SUCCEEDED),
        failed=members.count(Stage.FAILED),
        reason=reason,
        message=message,
    )


def _state(members: Members, status: GangStatus) -> GangState:
    if not members.bound:
        if members.pending or members.count(Stage.GATED):
            return GangState.WAITING
        return GangState.FINISHED if members.all else GangState.EMPTY
    if status.minimum is not None and not status.quorate:
        return GangState.BELOW_QUORUM
    yet_to_run = [pod for pod in members.bound.values() if pod.phase != "Running"]
    started = members.running and status.is_quorate(minus=yet_to_run)
    return GangState.RUNNING if started or not yet_to_run else GangState.STARTING


def _cause(members: Members) -> tuple[str, str] | tuple[None, None]:
    """What most of the unbound members say. They differ while conditions are being rewritten."""
    # The scheduler's word on pending members tells more than the API server's on gated ones.
    unbound = members.pending.values() or [pod for pod in members.all.values() if pod.gated]
    causes = Counter(pod.unscheduled[:2] for pod in unbound if pod.unscheduled)
    return causes.most_common(1)[0][0] if causes else (None, None)


def _row(gang: GangEntry) -> tuple[str, ...]:
    return (
        gang.namespace,
        gang.name,
        gang.dialect,
        str(gang.members),
        str(gang.bound),
        "?" if gang.quorum is None else str(gang.quorum),
        gang.state,
        ": ".join(filter(None, (gang.reason, gang.message))),
    )
