"""`muster get gangs`: the gangs as a standby would count them, and what their pods say."""

from collections import Counter
from enum import StrEnum

from msgspec import Struct

from muster.cli.standby import SIZES, read_gangs, read_owners
from muster.cli.terminal import print_columns, warn
from muster.kube.reading import EVERYWHERE, Reader
from muster.model.errors import listed
from muster.model.gangs import Dialect
from muster.state.views import Branch, Gang, GangStatus, LaterStage, Members, Stage, Views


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
    stages: list[LaterStage]
    tree: Branch | None


class GangReport(Struct, frozen=True):
    namespace: str | None  # None for all of them.
    gangs: list[GangEntry]

    def print_tables(self) -> None:
        if not self.gangs:
            warn(f"no gangs in the namespace {self.namespace}" if self.namespace else "no gangs")
            return
        rows = [_row(gang) for gang in self.gangs]
        hidden = ["NAMESPACE"] if self.namespace else []
        print_columns(rows, hidden=hidden, if_set=("SUBGROUPS", "EXPECTED"))


async def list_gangs(reader: Reader, namespace: str | None, *, all_namespaces: bool) -> GangReport:
    scope = EVERYWHERE if all_namespaces else namespace or reader.namespace
    pods = await reader.pods(scope)
    sizes = await reader.permitted_events(SIZES, scope)
    views = await read_gangs(reader, pods, sizes, await read_owners(reader, pods, scope))
    gangs = sorted(
        (gang for gang in views.gangs() if not (gang.is_plain_pod or _sizes_another(views, gang))),
        key=lambda g: g.key,
    )
    return GangReport(scope or None, [_entry(gang, views) for gang in gangs])


def _sizes_another(views: Views, gang: Gang) -> bool:
    """Whether it is only a PodGroup that gives its size to pods with Muster's own key."""
    user = views.gang(gang.key._replace(dialect=Dialect.MUSTER))
    if gang.members.all or user is None:
        return False
    return views.status(user).pod_group is gang.pod_group


def _entry(gang: Gang, views: Views) -> GangEntry:
    members, status = gang.members, views.status(gang)
    outline = views.outline(gang, with_holds=False)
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
        stages=outline.stages,
        tree=outline.tree,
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


def _row(gang: GangEntry) -> dict[str, str]:
    subgroups = gang.tree.subgroups if gang.tree else []
    placed = sum(each.bound >= max(each.min_pods, 1) for each in subgroups)
    expected = [f"{each.role}={each.pods}" for each in gang.stages]
    return {
        "NAMESPACE": gang.namespace,
        "NAME": gang.name,
        "DIALECT": gang.dialect,
        "MEMBERS": str(gang.members),
        "BOUND": str(gang.bound),
        "QUORUM": "?" if gang.quorum is None else str(gang.quorum),
        "SUBGROUPS": f"{placed}/{len(subgroups)}" if subgroups else "-",
        "EXPECTED": listed(expected).replace(", ", ",") or "-",
        "STATE": gang.state,
        "CAUSE": ": ".join(filter(None, (gang.reason, gang.message))),
    }
