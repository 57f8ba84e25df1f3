"""Finds what a name means in a namespace, and what that object itself says."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum

import msgspec
from msgspec import Struct

from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader, collection_path, kind_named
from muster.kube.wire.common import Wire
from muster.kube.wire.pods import read_pod
from muster.model.catalog import Job
from muster.model.errors import InputError, quoted
from muster.model.gangs import PodGroup
from muster.model.pods import Pod
from muster.simulator.advice.levers import listed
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


class Word(Struct, frozen=True):
    reason: str
    message: str


class Subject(Struct, frozen=True):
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
            return bool(self.source.submission and self.source.submission.waits)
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


async def find_subject(
    reader: Reader, text: str, namespace: str | None
) -> tuple[Subject, list[Pod]]:
    """What is meant, and the pods of its namespace. Of namesakes, one that waits is meant."""
    prefix, _, name = text.rpartition("/")
    kind = _KINDS.get(prefix.lower())
    if not _NAME.fullmatch(name):
        raise InputError(f"{quoted(text)} is not a name: write NAME, KIND/NAME or NAMESPACE/NAME")
    if prefix and not kind:
        namespace = prefix
    elif namespace == EVERYWHERE:
        namespace = await _namespace_of(reader, name)
    namespace = namespace or reader.namespace
    pods = await _pods(reader, namespace, name)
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


async def own_word(reader: Reader, subject: Subject) -> Word | None:
    """What a scheduler last wrote: on most of its pods, in a Job's Events, or on a PodGroup."""
    unbound = [pod for pod in subject.unbound if not pod.gated] or subject.unbound
    if said := Counter(pod.unscheduled[:2] for pod in unbound if pod.unscheduled):
        return Word(*said.most_common(1)[0][0])
    if unbound or subject.source is None:
        return None
    if isinstance(subject.source, PodGroup):
        match subject.source.status.get("conditions"):
            case [*_, {"reason": str(reason), "message": str(message)}]:
                return Word(reason, message)
        return None
    with suppress(ForbiddenError):
        path = f"/api/v1/namespaces/{subject.namespace}/events"
        selector = f"involvedObject.uid={subject.source.uid}"
        listed = await reader.fetch(path, _Events, "list events", fieldSelector=selector)
        events = sorted(
            (
                (each.last_timestamp or each.event_time or "", each.reason, each.message)
                for each in (listed.items if listed else ())
                if each.reason in ("JobEnqueued", "QuotaNotSatisfied")
            ),
        )
        return Word(*events[-1][1:]) if events else None
    return None


async def _namespace_of(reader: Reader, name: str) -> str:
    homes = {pod.namespace for pod in await reader.pods() if name in (pod.name, pod.gang_key.name)}
    for event in () if homes else await reader.permitted_events(_OTHER_KINDS):
        match event:
            case EntryUpdated(Job(key)) if key.endswith(f"/{name}"):
                homes.add(key.partition("/")[0])
            case PodGroupUpdated(group) if group.key.name == name:
                homes.add(group.key.namespace)
    if len(homes) != 1:
        where = f"in {listed(sorted(homes))}: choose one with -n" if homes else "in no namespace"
        raise InputError(f"{quoted(name)} is {where}")
    return homes.pop()


async def _pods(reader: Reader, namespace: str, name: str) -> list[Pod]:
    try:
        return await reader.pods(namespace)
    except ForbiddenError:
        with suppress(ForbiddenError):
            path = f"{collection_path(kinds.POD, namespace)}/{name}"
            if raw := await reader.fetch(path, msgspec.Raw, f"get the pod {name}"):
                return [read_pod(raw)]
        raise


def _of_pods(namespace: str, name: str, pods: list[Pod]) -> Iterator[Subject]:
    members = [pod for pod in pods if pod.membership and pod.membership.name == name]
    for key in sorted({pod.gang_key for pod in members}):
        yield Subject(Kind.GANG, namespace, name, [pod for pod in members if pod.gang_key == key])
    yield from (Subject(Kind.POD, namespace, name, [pod]) for pod in pods if pod.name == name)


def _of_others(
    namespace: str, name: str, pods: list[Pod], others: list[Event]
) -> Iterator[Subject]:
    for event in others:
        match event:
            case EntryUpdated(Job() as job) if job.key == f"{namespace}/{name}":
                owned = [pod for pod in pods if pod.owner_uid == job.uid]
                yield Subject(Kind.JOB, namespace, name, owned, job)
            case PodGroupUpdated(group) if group.key.name == name:
                members = [pod for pod in pods if pod.membership and pod.membership.name == name]
                yield Subject(Kind.POD_GROUP, namespace, name, members, group)
