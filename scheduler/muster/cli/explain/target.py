"""Resolves the NAME of `muster explain` to an object, and reads the cause reported on it."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum

import msgspec
from msgspec import Struct

from muster.cli.owned_gangs import read_owners
from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader, collection_path, kind_named
from muster.kube.wire.pods import read_pod
from muster.model.catalog import Job
from muster.model.errors import InputError, listed, quoted
from muster.model.gangs import PodGroup
from muster.model.pods import Pod
from muster.model.wire import Wire
from muster.simulator.cluster_copy import is_unbound
from muster.state.events import EntryUpdated, Event, PodGroupUpdated

_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9_.]*")
_OTHER_KINDS = (kind_named("Job"), *kinds.POD_GROUPS.values())


class Kind(StrEnum):
    GANG = "Gang"
    POD = "Pod"
    JOB = "Job"
    POD_GROUP = "PodGroup"


_KINDS = {f"{kind.lower()}{plural}": kind for kind in Kind for plural in ("", "s")}


class ReportedCause(Struct, frozen=True):
    reason: str
    message: str


class Target(Struct, frozen=True):
    kind: Kind
    namespace: str
    name: str
    pods: list[Pod]
    source: Job | PodGroup | None = None

    @property
    def unbound(self) -> list[Pod]:
        return list(filter(is_unbound, self.pods))

    @property
    def awaits_admission(self) -> bool:
        if isinstance(self.source, Job):
            return bool(self.source.workload and self.source.workload.waits)
        return self.source is not None and not self.source.admitted and not self.pods

    @property
    def waits(self) -> bool:
        return bool(self.unbound) or self.awaits_admission


class _Event(Wire, frozen=True):
    reason: str = ""
    message: str = ""
    event_time: str | None = None
    last_timestamp: str | None = None


class _Events(Wire, frozen=True):
    items: list[_Event]


async def find_target(
    reader: Reader, text: str, namespace: str | None, home: str | None
) -> tuple[Target, list[Pod]]:
    """The named object and its namespace's pods. If several have the name, a waiting one wins."""
    prefix, _, name = text.rpartition("/")
    kind = _KINDS.get(prefix.lower())
    if not _NAME.fullmatch(name):
        raise InputError(f"{quoted(text)} is not a name: write NAME, KIND/NAME or NAMESPACE/NAME")
    if prefix and not kind:
        namespace = prefix
    elif namespace == EVERYWHERE:
        namespace = await _namespace_of(reader, name, home)
    namespace = namespace or reader.namespace
    pods = await _as_members(reader, await _pods(reader, namespace, name), namespace, home)
    found = [each for each in _of_pods(namespace, name, pods) if kind in (None, each.kind)]
    if not any(each.waits for each in found) and kind is not Kind.POD:
        others = await reader.permitted_events(_OTHER_KINDS, namespace)
        wanted = (Kind.POD_GROUP,) if kind is Kind.GANG else (kind,) if kind else tuple(Kind)
        found += (each for each in _of_others(namespace, name, pods, others) if each.kind in wanted)
    if not found:
        what = kind or "gang, pod, Job or PodGroup"
        gaps = "".join(f" ({gap})" for gap in reader.gaps)
        raise InputError(f"there is no {what} {quoted(name)} in the namespace {namespace}{gaps}")
    return next((each for each in found if each.waits), found[0]), pods


async def reported_cause(reader: Reader, target: Target) -> ReportedCause | None:
    """The pods' commonest condition, else a PodGroup's last condition or a Job's last Event."""
    unbound = [pod for pod in target.unbound if not pod.gated] or target.unbound
    if causes := Counter(pod.unscheduled[:2] for pod in unbound if pod.unscheduled):
        return ReportedCause(*causes.most_common(1)[0][0])
    if unbound or target.source is None:
        return None
    if isinstance(target.source, PodGroup):
        match target.source.status.get("conditions"):
            case [*_, {"reason": str(reason), "message": str(message)}]:
                return ReportedCause(reason, message)
        return None
    with suppress(ForbiddenError):
        path = f"/api/v1/namespaces/{target.namespace}/events"
        selector = f"involvedObject.uid={target.source.uid}"
        listed = await reader.fetch(path, _Events, "list events", fieldSelector=selector)
        events = sorted(
            (
                (each.last_timestamp or each.event_time or "", each.reason, each.message)
                for each in (listed.items if listed else ())
                if each.reason in ("JobEnqueued", "QuotaNotSatisfied")
            ),
        )
        return ReportedCause(*events[-1][1:]) if events else None
    return None


async def _as_members(reader: Reader, pods: list[Pod], scope: str, home: str | None) -> list[Pod]:
    owners = await read_owners(reader, pods, scope, home)
    return owners.as_members(pods) if owners else pods


async def _namespace_of(reader: Reader, name: str, home: str | None) -> str:
    pods = await _as_members(reader, await reader.pods(), EVERYWHERE, home)
    namespaces = {pod.namespace for pod in pods if name in (pod.name, pod.gang_key.name)}
    for event in () if namespaces else await reader.permitted_events(_OTHER_KINDS):
        match event:
            case EntryUpdated(Job(key)) if key.endswith(f"/{name}"):
                namespaces.add(key.partition("/")[0])
            case PodGroupUpdated(group) if group.key.name == name:
                namespaces.add(group.key.namespace)
    if len(namespaces) != 1:
        where = (
            f"in {listed(sorted(namespaces))}: choose one with -n"
            if namespaces
            else "in no namespace"
        )
        raise InputError(f"{quoted(name)} is {where}")
    return namespaces.pop()


async def _pods(reader: Reader, namespace: str, name: str) -> list[Pod]:
    try:
        return await reader.pods(namespace)
    except ForbiddenError:
        with suppress(ForbiddenError):
            path = f"{collection_path(kinds.POD, namespace)}/{name}"
            if raw := await reader.fetch(path, msgspec.Raw, f"get the pod {name}"):
                return [read_pod(raw)]
        raise


def _of_pods(namespace: str, name: str, pods: list[Pod]) -> Iterator[Target]:
    members = [pod for pod in pods if pod.membership and pod.membership.name == name]
    for key in sorted({pod.gang_key for pod in members}):
        yield Target(Kind.GANG, namespace, name, [pod for pod in members if pod.gang_key == key])
    yield from (Target(Kind.POD, namespace, name, [pod]) for pod in pods if pod.name == name)


def _of_others(namespace: str, name: str, pods: list[Pod], others: list[Event]) -> Iterator[Target]:
    for event in others:
        match event:
            case EntryUpdated(Job() as job) if job.key == f"{namespace}/{name}":
                owned = [pod for pod in pods if pod.owner_uid == job.uid]
                yield Target(Kind.JOB, namespace, name, owned, job)
            case PodGroupUpdated(group) if group.key.name == name:
                members = [pod for pod in pods if pod.membership and pod.membership.name == name]
                yield Target(Kind.POD_GROUP, namespace, name, members, group)
