"""`muster simulate --from-cluster`: manifests, planned on a copy of the live cluster."""

import time
from pathlib import Path

from msgspec import Struct, structs

from muster.cli.capacity import CapacityReport, compare
from muster.cli.copying import copy_of, identity, live_manifests, published_config, read_objects
from muster.cli.options import load_config
from muster.cli.simulate import (
    admitted,
    lost_hours,
    print_fates,
    read_files,
    summary_of,
    warn_about_config,
)
from muster.cli.terminal import print_table
from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.reading import Reader, kind_named
from muster.kube.schedulers import Scheduler, find_schedulers
from muster.model.catalog import Job, Template
from muster.model.errors import InputError, quoted
from muster.model.owners import OwnerObject
from muster.model.pods import Pod
from muster.model.queues import Queue
from muster.model.scheduler_names import MUSTER
from muster.model.wire import timestamp
from muster.simulator.admission import admit
from muster.simulator.cluster_copy import ClusterCopy
from muster.simulator.controllers.base import OwnerSpec
from muster.simulator.controllers.manager import OwnerKey, owner_of
from muster.simulator.controllers.operators.manager import OPERATORS
from muster.simulator.edits import apply_edits
from muster.simulator.manifests import Manifest
from muster.simulator.rehearsal import Eviction, OutOfTimeError, Rehearsal
from muster.simulator.simulation import Fate
from muster.simulator.steps import settled_at_start
from muster.state.events import EntryUpdated, Event, NodeUpdated, PodUpdated, entries_in

_EDITABLE = kinds.NODE, kinds.QUEUE


class WhatIfOptions(Struct, frozen=True):
    paths: list[Path]
    namespace: str | None
    config: Path | None
    scheduler_names: list[str]
    scheduler_namespace: str | None
    timeout_seconds: float
    gangs_from_owners: bool = False


class WhatIfReport(Struct, frozen=True):
    pods: list[Fate]
    evicted: list[Eviction]
    summary: dict[str, float]

    def print_tables(self) -> None:
        print_fates(self.pods)
        if self.evicted:
            print()
            print_table(
                ("EVICTED", "NODE", "QUEUE"),
                ((f"{e.namespace}/{e.name}", e.node, e.queue) for e in self.evicted),
            )
        at_once = sum(fate.bound_at_seconds == 0 for fate in self.pods)
        later = self.summary["bound"] - at_once
        lost = lost_hours(self.summary["lostGpuHours"]) if self.evicted else ""
        print(
            f"\nOf {len(self.pods)} pods, {at_once} would start now and {later} later; "
            f"evictions: {len(self.evicted)}{lost}. Nothing was changed."
        )


async def simulate_on_copy(reader: Reader, options: WhatIfOptions) -> WhatIfReport | CapacityReport:
    manifests = read_files(options.paths)
    edited = {each.kind for each in manifests}
    originals = await live_manifests(reader, *(k for k in _EDITABLE if k.name in edited))
    reader.gaps += apply_edits(manifests, originals)
    now = _as_new(manifests, options.namespace or reader.namespace)
    defaults = await live_manifests(reader, kinds.NAMESPACE, kind_named("PriorityClass"))
    new = admit(manifests, defaults).events
    pods = [event.pod for event in new if isinstance(event, PodUpdated)]
    brings_work = bool(pods) or any(kind in OPERATORS for kind, _ in _owners(new))

    scheduler = await _scheduler(reader, options, pods)
    config = _config(options, scheduler, options.config)
    names = options.scheduler_names or (scheduler and scheduler.published.scheduler_names)
    # The pods have picked the scheduler, whose plugins may read more of the manifests.
    framework = Framework(config)
    result = admitted(manifests, framework, defaults)
    asked = [*pods, *_templates(result.events)]
    live = await read_objects(reader, scheduler, framework, asked, new)
    present = set(map(identity, live))
    kept = {identity(each) for each in result.claims} & present  # They outlive their pods.
    new = [each for each in result.events if identity(each) not in kept]
    staying, replaced = _split_replaced(reader, live, new)
    objects = [*staying, *new]
    objects += settled_at_start(framework, objects)
    warn_about_config(framework, objects)
    copy = copy_of(objects, config, tuple(names or [MUSTER]), options.timeout_seconds)
    copy = structs.replace(copy, now=max(copy.now, now), deleted=tuple(replaced))
    if brings_work:
        return _simulate(reader, copy, pods, _owners(new))

    if not options.config and len(manifests) == result.ignored.total():
        raise InputError("the manifests give no pod, and no other object that scheduling reads")
    present_config = _config(options, scheduler, None)
    _check_change(reader, live, new, same_config=config == present_config)
    present_framework = Framework(present_config)
    if {*map(str, kinds.watched(present_framework))} - {*map(str, kinds.watched(framework))}:
        live = await read_objects(reader, scheduler, present_framework, [])
    live = [*live, *settled_at_start(present_framework, live)]
    before = structs.replace(copy, objects=live, config=present_config, deleted=())
    return await compare(reader, before, copy, defaults)


def _config(options: WhatIfOptions, scheduler: Scheduler | None, path: Path | None) -> Config:
    config = published_config(scheduler) if scheduler and not path else load_config(path)[0]
    if options.gangs_from_owners or (scheduler and scheduler.gangs_from_owners):
        return config.with_gangs_from_owners()
    return config


def _check_change(
    reader: Reader, live: list[Event], new: list[Event], *, same_config: bool
) -> None:
    known = {identity(each): each for each in live}
    changes = [each for each in new if known.get(identity(each)) != each]
    if same_config and not changes:
        reader.gaps.append("this changes nothing that scheduling reads")
    for each in changes:
        match each:
            case EntryUpdated(Queue(key=name, problem=problem)) if problem:
                raise InputError(f"Queue {quoted(name)}: {problem}")
            case NodeUpdated(node) if node.windows and node.windows[0].problem:
                raise InputError(f"Node {quoted(node.name)}: {node.windows[0].problem}")


def _as_new(manifests: list[Manifest], namespace: str) -> float:
    """Sets the metadata that `kubectl create` would. Returns the time of creation."""
    now = time.time() + 1  # Timestamps are in whole seconds, and the manifests must be newest.
    for each in manifests:
        each.metadata.pop("uid", None)
        each.metadata["creationTimestamp"] = timestamp(now)
        each.metadata["namespace"] = each.metadata.get("namespace") or namespace
        if each.kind in ("Pod", "Job", "PodGroup", *OPERATORS):
            each.body.pop("status", None)
    return now


async def _scheduler(reader: Reader, options: WhatIfOptions, pods: list[Pod]) -> Scheduler | None:
    schedulers = await find_schedulers(reader, options.scheduler_namespace)
    wanted = options.scheduler_names or sorted({pod.scheduler_name for pod in pods})
    named = [each for name in wanted for each in schedulers.answering_to(name)]
    scheduler = next(iter(named or schedulers.found), None)
    if scheduler is None and not (options.config and pods):
        why = schedulers.blind_spot or "no Muster has published its config"
        what = "compared with" if options.config else "under"
        reader.gaps.append(f"{why}, so this is {what} the default config")
    elif scheduler and scheduler.running is False:
        reader.gaps.append(f"Muster ({scheduler}) is not running: {scheduler.evidence}")
    elif len({str(each) for each in (named if wanted else schedulers.current)}) > 1:
        reader.gaps.append(f"several Musters could take these pods; this is {scheduler}'s plan")
    return scheduler


def _templates(objects: list[Event]) -> list[Pod]:
    """A suspended owner has no pods yet to show what it will need."""
    sets = (each for owner in entries_in(objects, OwnerObject) for each in owner.pod_sets.values())
    return [each.template.pod for each in sets if isinstance(each.template, Template)]


def _split_replaced(
    reader: Reader, live: list[Event], new: list[Event]
) -> tuple[list[Event], list[Pod]]:
    """The live objects that stay, and the pods that go, by their own or their owner's name."""
    owners = _owners(new)
    names = {*owners, *(("Pod", str(each.pod)) for each in new if isinstance(each, PodUpdated))}
    kept, gone, replaced = [], list[Pod](), set[OwnerKey]()
    for each in live:
        if name := next((name for name in _names(each, names) if name in names), None):
            replaced.add(name)
            gone += [each.pod] if isinstance(each, PodUpdated) else []
        else:
            kept.append(each)
    if replaced:
        more = f" and {len(replaced) - 1} more" if len(replaced) > 1 else ""
        first = " ".join(min(replaced))
        reader.gaps.append(f"in the cluster already, and taken as deleted: {first}{more}")
    return kept, gone


def _names(event: Event, known: set[OwnerKey]) -> list[OwnerKey]:
    """An object's owner, and then itself."""
    match event:
        case PodUpdated(pod):
            return [*([owner_of(pod, known)] if pod.owners else []), ("Pod", str(pod))]
        case EntryUpdated(Job(key) | OwnerSpec(key, "Job")):
            return [("Job", key)]
    return []


def _owners(objects: list[Event]) -> list[OwnerKey]:
    return [(each.kind, each.key) for each in entries_in(objects, OwnerSpec)]


def _simulate(
    reader: Reader, copy: ClusterCopy, first: list[Pod], owners: list[OwnerKey]
) -> WhatIfReport:
    try:
        rehearsal = Rehearsal(copy, timed=True)
    except OutOfTimeError as error:
        raise InputError("planning ran out of time: see --timeout") from error
    pods = {pod.uid: pod for pod in first}
    unbound, listed = list(first), dict.fromkeys(owners, 0)

    def all_bound() -> bool:
        for owner, count in listed.items():
            later = rehearsal.pods_of(owner)[count:]
            listed[owner] += len(later)
            unbound.extend(pod for pod in later if pod.uid not in pods)
            pods.update((pod.uid, pod) for pod in later)
        unbound[:] = (pod for pod in unbound if not rehearsal.fate(pod).node)
        for pod in unbound:
            if pod.uid not in reasons:
                reasons[pod.uid] = ": ".join(rehearsal.why_unbound(pod))
        return not (unbound or any(map(rehearsal.has_more, owners)))

    reasons: dict[str, str] = {}  # Why each pod did not start as soon as it came.
    try:
        rehearsal.play_until(all_bound)
    except OutOfTimeError:
        reader.gaps.append("planning ran out of time, so more may start later: see --timeout")
    reader.gaps.extend(rehearsal.unresumed())
    fates = [rehearsal.fate(pod) for pod in pods.values()]
    for uid, fate in zip(pods, fates, strict=True):
        fate.reason = fate.reason or reasons.get(uid)
    evicted = rehearsal.evicted_for(frozenset(pods))
    lost = (rehearsal.lost_gpu_hours.get(uid, 0.0) for uid in rehearsal.victims_of(frozenset(pods)))
    return WhatIfReport(fates, evicted, summary_of(rehearsal, fates, lost))
