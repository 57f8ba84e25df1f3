"""Resolves the NAME of `muster explain` to an object, even one that has gone."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import structs

from muster.cli.explain.evictions import kinds_named, namespaces_that_lost, read_evictions
from muster.cli.explain.lineage import evictions_of
from muster.cli.explain.target import Kind, Target, controllers_of
from muster.cli.standby import SIZES, owner_kinds, quietly, read_gangs, read_owners
from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader, collection_path
from muster.kube.wire.evictions import EvictionRecord
from muster.kube.wire.pods import read_pod
from muster.model.catalog import Job
from muster.model.errors import InputError, listed, quoted
from muster.model.owners import OwnerObject, owner_key
from muster.model.pods import Pod
from muster.simulator.cluster_copy import is_unbound
from muster.state.events import EntryUpdated, Event, PodGroupUpdated
from muster.state.views import Views

_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9_.]*")


_KINDS = {f"{kind.lower()}{plural}": kind for kind in Kind for plural in ("", "s")}
# Muster does not watch these kinds, so knows them only by their pods.
_CONTROLLERS = Kind.DEPLOYMENT, Kind.REPLICA_SET, Kind.STATEFUL_SET, Kind.DAEMON_SET, Kind.CRON_JOB
_SHORT_NAMES = {
    "cj": "cronjob",
    "deploy": "deployment",
    "ds": "daemonset",
    "js": "jobset",
    "lws": "leaderworkerset",
    "rs": "replicaset",
    "sts": "statefulset",
}
_SCHEDULED_JOB = re.compile(r"[^/]+/(.+)-\d{8,}")  # A CronJob adds the minute to its own name.


class Found(NamedTuple):
    target: Target
    pods: list[Pod]  # All of its namespace, each in its gang.
    views: Views


async def find_target(reader: Reader, text: str, namespace: str | None, home: str | None) -> Found:
    """If several objects have the name, a waiting one wins. `home` is Muster's namespace."""
    prefix, _, name = text.rpartition("/")
    if not _NAME.fullmatch(name):
        raise InputError(f"{quoted(text)} is not a name: write NAME, KIND/NAME or NAMESPACE/NAME")
    if not prefix:
        return await _find(reader, None, name, namespace, home)
    if (kind := _kind(prefix.lower())) is None:
        return await _find(reader, None, name, prefix, home)
    try:
        return await _find(reader, kind, name, namespace, home)
    except InputError:
        with suppress(InputError):  # A namespace may be called as a kind is.
            return await _find(reader, None, name, prefix, home)
        raise


def _kind(word: str) -> Kind | kinds.Kind | None:
    word = _SHORT_NAMES.get(word, word)
    if kind := _KINDS.get(word.removesuffix(".apps").removesuffix(".batch")):
        return kind
    return next((k for k in owner_kinds() if word in (k.name.lower(), k.plural, str(k))), None)


async def _find(
    reader: Reader, kind: Kind | kinds.Kind | None, name: str, scope: str | None, home: str | None
) -> Found:
    of_owner = kind if isinstance(kind, kinds.Kind) else None
    if scope == EVERYWHERE:
        scope = await _namespace_of(reader, name, kind)
    namespace = scope or reader.namespace
    pods = await _pods(reader, namespace, name)
    owners = await read_owners(reader, pods, namespace, home, always=bool(of_owner))
    views = await read_gangs(reader, pods, await quietly(reader, SIZES, namespace), owners)
    pods = list(map(views.as_member, pods))
    wanted = of_owner.name if of_owner else kind
    found = [*_of_pods(namespace, name, pods), *_of_owners(name, pods, views)]
    if kind in _CONTROLLERS and (own := [pod for pod in pods if _controls(kind, name, pod)]):
        found.append(_of_gangs(str(kind), namespace, name, own))
    found = [each for each in found if wanted in (None, each.kind)]
    if not (any(each.waits for each in found) or kind is Kind.POD or of_owner):
        events = await reader.permitted_events(SIZES, namespace)
        others = _of_others(kind, namespace, name, pods, events)
        wanted = Kind.POD_GROUP if kind is Kind.GANG else kind
        found += (each for each in others if wanted in (None, each.kind))
    found = found or list(_of_references(kind, namespace, name, pods, views))
    records, refusal = None, list[str]()
    try:
        records = await read_evictions(reader, namespace)
    except InputError as error:
        refusal.append(str(error))
    found = found or list(_of_records(kind, namespace, name, records or [], views))
    if not found:
        what = of_owner.name if of_owner else kind or "gang, pod, Job or PodGroup"
        what = f"pod of the {what}" if kind in _CONTROLLERS else what
        gaps = "".join(f" ({gap})" for gap in (*reader.gaps, *refusal))
        raise InputError(f"there is no {what} {quoted(name)} in the namespace {namespace}{gaps}")
    target = next((each for each in found if each.waits), found[0])
    evictions = records and evictions_of(target, records, views)
    return Found(structs.replace(target, evictions=evictions), pods, views)


async def _namespace_of(reader: Reader, name: str, kind: Kind | kinds.Kind | None) -> str:
    of_owner = kind if isinstance(kind, kinds.Kind) else None
    pods = [] if of_owner else await reader.pods()
    if kind in _CONTROLLERS:
        namespaces = {pod.namespace for pod in pods if _controls(kind, name, pod)}
    else:
        namespaces = {pod.namespace for pod in pods if name in (pod.name, pod.gang_key.name)}
    events = await reader.events(of_owner) if of_owner else []
    if not (namespaces or of_owner):
        events += await reader.permitted_events(SIZES)
        events += await quietly(reader, owner_kinds(), EVERYWHERE)
    for event in events:
        match event:
            case EntryUpdated(Job(key)) if _job_name(kind, key) == name:
                namespaces.add(key.partition("/")[0])
            case PodGroupUpdated(group) if group.key.name == name:
                namespaces.add(group.key.namespace)
            case EntryUpdated(OwnerObject() as owner) if owner.name == name:
                namespaces.add(owner.namespace)
    namespaces = namespaces or await namespaces_that_lost(reader, name)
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


def _of_owners(name: str, pods: list[Pod], views: Views) -> Iterator[Target]:
    known = views.catalog.of(OwnerObject)
    for owner in (each for each in known.values() if each.name == name):
        parent = owner.parent and owner_key(owner.namespace, owner.parent.kind, owner.parent.name)
        top = known.get(parent or "", owner)
        own = [pod for pod in pods if owner.key in (each.key for each in views.owners_of(pod))]
        yield _of_gangs(owner.kind, owner.namespace, name, own, top)


def _of_gangs(
    kind: str, namespace: str, name: str, own: list[Pod], owner: OwnerObject | None = None
) -> Target:
    own = sorted(own, key=lambda pod: (not pod.membership, len(pod.gang_key.name), pod.gang_key))
    gangs = list(dict.fromkeys(pod.membership.name for pod in own if pod.membership))
    if first := next(filter(is_unbound, own), None):
        own = [pod for pod in own if pod.gang_key == first.gang_key]
    return Target(kind, namespace, name, own, owner=owner, gangs=gangs)


def _controls(kind: Kind | kinds.Kind | None, name: str, pod: Pod) -> bool:
    if kind is Kind.DEPLOYMENT:
        return pod.deployment == name
    if kind is Kind.CRON_JOB:
        return _job_name(kind, pod.job_key) == name
    return any(owner.kind == kind and owner.name == name for owner in pod.owners)


def _job_name(kind: Kind | kinds.Kind | None, key: str) -> str:
    """The name by which a Job is asked for: its own, or its CronJob's."""
    if kind is not Kind.CRON_JOB:
        return key.partition("/")[2]
    return scheduled[1] if (scheduled := _SCHEDULED_JOB.fullmatch(key)) else ""


def _of_others(
    kind: Kind | kinds.Kind | None, namespace: str, name: str, pods: list[Pod], others: list[Event]
) -> Iterator[Target]:
    for event in others:
        match event:
            case EntryUpdated(Job() as job) if _job_name(kind, job.key) == name:
                owned = [pod for pod in pods if pod.owner_uid == job.uid]
                shown = Kind.CRON_JOB if kind is Kind.CRON_JOB else Kind.JOB
                yield Target(shown, namespace, name, owned, job)
            case PodGroupUpdated(group) if group.key.name == name:
                members = [pod for pod in pods if pod.membership and pod.membership.name == name]
                yield Target(Kind.POD_GROUP, namespace, name, members, group)


def _of_references(
    kind: Kind | kinds.Kind | None, namespace: str, name: str, pods: list[Pod], views: Views
) -> Iterator[Target]:
    """An owner that the caller may not list, as its pods and their Jobs name it."""
    for each in owner_kinds() if kind is None else [kind] if isinstance(kind, kinds.Kind) else []:
        wanted = each.name, name
        own = [p for p in pods if wanted in ((o.kind, o.name) for o in controllers_of(p, views))]
        if own:
            yield _of_gangs(each.name, namespace, name, own)


def _of_records(
    kind: Kind | kinds.Kind | None,
    namespace: str,
    name: str,
    records: list[EvictionRecord],
    views: Views,
) -> Iterator[Target]:
    """What has no pods left. A gang is then known by its Job, if that is still there."""
    wanted = {kind.name if isinstance(kind, kinds.Kind) else kind}
    if kind is None and records:
        wanted = {*Kind, *(each.name for each in owner_kinds())} - {*_CONTROLLERS}
    jobs = {job.uid: job for job in views.catalog.of(Job).values()}
    for record in records:
        for each in filter(wanted.__contains__, kinds_named(record, name)):
            owners = record.owners if each == Kind.GANG else ()
            job = next((jobs[owner.uid] for owner in owners if owner.uid in jobs), None)
            yield Target(each, namespace, name, [], job, only_recorded=job is None)
