"""`muster get pending`: what the leader has listed as waiting, checked against the objects."""

import math
import time
from collections.abc import Iterator

from msgspec import Struct

from muster.cli.standby import SIZES, owner_kinds, read_gangs, read_owners
from muster.cli.terminal import print_columns, short_duration, warn
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader
from muster.kube.schedulers import find_schedulers
from muster.kube.tenant_status import read_sections
from muster.kube.wire.pending import SECTION, PendingList, Waiting, read_lists
from muster.model.catalog import Job
from muster.model.errors import counted
from muster.model.gangs import GangKey
from muster.model.owners import OwnerObject
from muster.model.pods import Pod
from muster.model.scheduler_names import MUSTER
from muster.model.wire import timestamp
from muster.simulator.cluster_copy import is_unbound
from muster.state.events import EntryUpdated, Event, PodGroupUpdated


class PendingEntry(Struct, frozen=True, rename="camel"):
    namespace: str
    kind: str
    name: str
    pods: int
    age_seconds: int
    reason: str | None
    # The rest is the leader's, and null for what it has not listed.
    queue: str | None = None
    position: int | None = None
    length: int | None = None
    gpus: float | None = None
    expected_start: str | None = None
    starts_in_seconds: int | None = None
    published_at: str | None = None


class PendingReport(Struct, frozen=True):
    namespace: str | None  # None for all of them.
    pending: list[PendingEntry]
    notes: list[str]  # Why positions may be missing or old.

    def print_tables(self) -> None:
        if rows := [_row(each) for each in self.pending]:
            print_columns(rows, hidden=["NAMESPACE"] if self.namespace else [])
        else:
            warn(f"nothing waits in {self.namespace or 'any namespace'}")
        for note in self.notes:
            warn(note)


class _Live(Struct, frozen=True):
    """A workload that waits, as its objects show it."""

    entry: PendingEntry
    uids: list[str]


async def list_pending(
    reader: Reader, namespace: str | None, *, all_namespaces: bool
) -> PendingReport:
    scope, notes = EVERYWHERE if all_namespaces else namespace or reader.namespace, list[str]()
    pods, now = await reader.pods(scope), time.time()
    lists = await _published(reader, scope, notes)
    schedulers = await find_schedulers(reader, None)
    for each in schedulers.current:
        if each.running is False:
            notes.append(f"Muster ({each}) is not running, so its figures are old: {each.evidence}")
    names = schedulers.names or {n for _, each in lists for n in each.scheduler_names}
    live, unseen = await _live(reader, scope, pods, names or {MUSTER}, now)
    by_uid = {uid: each for each in live for uid in each.uids}
    gangs = {(e.entry.namespace, e.entry.name): e for e in live if e.entry.kind == "Gang"}
    entries, listed = [], set[int]()
    for home, found in lists:
        for waiting in found.waiting:
            own = by_uid.get(waiting.uid)
            own = own or (gangs.get((home, waiting.name)) if waiting.kind == "Gang" else None)
            if (own and own.entry.namespace == home) or waiting.kind in unseen:
                entries.append(_entry(home, waiting, found, now))
                listed.add(id(own))
    entries.sort(key=lambda each: (each.queue, each.position or math.inf))
    if entries and schedulers.blind_spot:
        age = short_duration(max(now - min(each.at for _, each in lists), 0))
        notes.append(f"Muster published these figures {age} ago, and does so when they change")
    if others := [each.entry for each in live if id(each) not in listed]:
        notes.append(
            f"no position is published for {counted(len(others), 'workload')}. If that lasts, "
            "Muster is not running, may not write muster-status, or has cut its list"
        )
    others.sort(key=lambda each: (-each.age_seconds, each.namespace, each.name))
    return PendingReport(scope or None, [*entries, *others], notes)


async def _published(reader: Reader, scope: str, notes: list[str]) -> list[tuple[str, PendingList]]:
    try:
        sections = await read_sections(reader, scope, SECTION)
    except ForbiddenError as error:
        notes.append(f"positions are unknown, since {error}")
        return []
    return [(home, each) for home in sections for each in read_lists(home, sections[home], notes)]


async def _live(
    reader: Reader, scope: str, pods: list[Pod], names: set[str], now: float
) -> tuple[list[_Live], set[str]]:
    """Also returns the kinds that could not be checked, for which the leader's word stands."""
    pods = [pod for pod in pods if pod.scheduler_name in names]
    objects: list[Event] = []
    unseen: set[str] = set()
    for kind in (*SIZES, *owner_kinds()):
        try:
            objects += await reader.events(kind, scope)
        except ForbiddenError:
            unseen.add(kind.name)
    gaps = len(reader.gaps)
    owners = await read_owners(reader, pods, scope)
    del reader.gaps[gaps:]  # An owner only puts pods in a gang, which the leader has done too.
    sizes = [each for each in objects if not isinstance(getattr(each, "entry", None), OwnerObject)]
    views = await read_gangs(reader, pods, sizes, owners)
    gangs: dict[GangKey, list[Pod]] = {}
    for pod in map(views.as_member, pods):
        if is_unbound(pod) and not pod.gated:
            gangs.setdefault(pod.gang_key, []).append(pod)
    with_pods = {(pod.namespace, pod.membership.name) for pod in pods if pod.membership}
    live = [_of_pods(key, members, now) for key, members in gangs.items()]
    return [*live, *_suspended(objects, with_pods, names, now)], unseen


def _of_pods(key: GangKey, pods: list[Pod], now: float) -> _Live:
    kind, age = "Gang" if pods[0].membership else "Pod", now - min(pod.created for pod in pods)
    reason = next((pod.unscheduled[0] for pod in pods if pod.unscheduled), None)
    entry = PendingEntry(key.namespace, kind, key.name, len(pods), max(int(age), 0), reason)
    return _Live(entry, [pod.uid for pod in pods])


def _suspended(
    objects: list[Event], with_pods: set[tuple[str, str]], names: set[str], now: float
) -> Iterator[_Live]:
    for event in objects:
        match event:
            case EntryUpdated(Job(workload=workload) as job) if workload and job.waits:
                found = job.namespace, "Job", job.name, workload.expected, job.created, job.uid
            case EntryUpdated(OwnerObject() as it) if it.waits and not it.parent:
                pods = sum(each.total for each in it.pod_sets.values())
                found = it.namespace, it.kind, it.name, pods, it.created, it.uid
            case PodGroupUpdated(group) if not (group.admitted or group.key[:2] in with_pods):
                if not (group.names_muster or names.intersection(group.usual_schedulers)):
                    continue
                key, pods = group.key, group.spec.min_member or 1
                found = key.namespace, "PodGroup", key.name, pods, group.created, group.uid
            case _:
                continue
        namespace, kind, name, pods, created, uid = found
        age = max(int(now - created), 0)
        yield _Live(PendingEntry(namespace, kind, name, pods, age, None), [uid])


def _entry(namespace: str, waiting: Waiting, source: PendingList, now: float) -> PendingEntry:
    start = waiting.start_after(now)
    return PendingEntry(
        namespace,
        waiting.kind,
        waiting.name,
        waiting.pods,
        max(int(now - waiting.since), 0),
        waiting.reason,
        waiting.queue,
        waiting.position,
        waiting.length,
        waiting.gpus,
        timestamp(start) if start else None,
        math.ceil(start - now) if start else None,
        timestamp(source.at),
    )


def _row(entry: PendingEntry) -> dict[str, str]:
    position = f"{entry.position}/{entry.length}" if entry.position else "-"
    start = entry.starts_in_seconds
    return {
        "QUEUE": entry.queue or "?",
        "POSITION": position if entry.published_at else "?",
        "NAMESPACE": entry.namespace,
        "KIND": entry.kind,
        "NAME": entry.name,
        "PODS": str(entry.pods),
        "GPUS": "?" if entry.gpus is None else f"{entry.gpus:g}",
        "AGE": short_duration(entry.age_seconds),
        "STARTS": f"in {short_duration(start)}" if start else "unknown",
        "REASON": entry.reason or "-",
    }
