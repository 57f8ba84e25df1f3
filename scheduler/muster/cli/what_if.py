"""`muster simulate --from-cluster`: manifests, planned on a copy of the live cluster."""

import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from muster.cli.copying import copy_of, published_config, read_objects
from muster.cli.options import load_config
from muster.cli.simulate import admitted, print_fates, read_files, warn_about_config
from muster.cli.terminal import print_table
from muster.framework import Framework
from muster.kube.reading import Reader, kind_named
from muster.kube.schedulers import Scheduler, find_schedulers
from muster.model.catalog import Job
from muster.model.errors import InputError
from muster.model.pods import Pod
from muster.model.wire import timestamp
from muster.simulator.admission import admit
from muster.simulator.cluster_copy import ClusterCopy
from muster.simulator.manifests import Manifest
from muster.simulator.rehearsal import Eviction, OutOfTimeError, Rehearsal
from muster.simulator.simulation import Fate
from muster.simulator.steps import settled_at_start
from muster.state.events import EntryUpdated, Event, PodUpdated


class WhatIfOptions(Struct, frozen=True):
    paths: list[Path]
    namespace: str | None
    config: Path | None
    scheduler_names: list[str]
    scheduler_namespace: str | None
    timeout_seconds: float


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
        print(
            f"\nOf {len(self.pods)} pods, {at_once} would start now and {later} later; "
            f"evictions: {len(self.evicted)}. Nothing was changed."
        )


async def simulate_on_copy(reader: Reader, options: WhatIfOptions) -> WhatIfReport:
    manifests = read_files(options.paths)
    now = _as_new(manifests, options.namespace or reader.namespace)
    defaults = await _live_manifests(reader, "Namespace", "PriorityClass")
    new = admit(manifests, defaults).events
    pods = [event.pod for event in new if isinstance(event, PodUpdated)]
    if not pods:
        raise InputError("the manifests give no pod: they need a Pod, or a Job that is not paused")

    scheduler = await _scheduler(reader, options, pods)
    if scheduler and not options.config:
        config = published_config(scheduler)
    else:
        config = load_config(options.config)[0]
    names = options.scheduler_names or (scheduler and scheduler.published.scheduler_names)
    # The pods have picked the scheduler, whose plugins may read more of the manifests.
    framework = Framework(config)
    new = admitted(manifests, framework, defaults)
    live = await read_objects(reader, scheduler, framework, pods)
    objects = [*_not_replaced(reader, live, new), *new]
    objects += settled_at_start(framework, objects)
    warn_about_config(framework, objects)
    copy = copy_of(objects, config, tuple(names or ["muster"]), options.timeout_seconds)
    return _simulate(reader, structs.replace(copy, now=max(copy.now, now)), pods)


def _as_new(manifests: list[Manifest], namespace: str) -> float:
    """Sets the metadata that `kubectl create` would. Returns the time of creation."""
    now = time.time() + 1  # Timestamps are in whole seconds, and the manifests must be newest.
    for each in manifests:
        each.metadata.pop("uid", None)
        each.metadata["creationTimestamp"] = timestamp(now)
        each.metadata["namespace"] = each.metadata.get("namespace") or namespace
        if each.kind in ("Pod", "Job", "PodGroup"):
            each.body.pop("status", None)
    return now


async def _live_manifests(reader: Reader, *kinds: str) -> list[Manifest]:
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    return [
        Manifest("the cluster", body | {"kind": kind})
        for kind in kinds
        for body in await reader.objects(kind_named(kind), decode)
    ]


async def _scheduler(reader: Reader, options: WhatIfOptions, pods: list[Pod]) -> Scheduler | None:
    schedulers = await find_schedulers(reader, options.scheduler_namespace)
    wanted = options.scheduler_names or sorted({pod.scheduler_name for pod in pods})
    named = [each for name in wanted for each in schedulers.answering_to(name)]
    scheduler = next(iter(named or schedulers.found), None)
    if scheduler is None and not options.config:
        why = schedulers.blind_spot or "no Muster has published its config"
        reader.gaps.append(f"{why}, so this is under the default config")
    elif scheduler and scheduler.running is False:
        reader.gaps.append(f"Muster ({scheduler}) is not running: {scheduler.evidence}")
    elif len({str(each) for each in named}) > 1:
        reader.gaps.append(f"several Musters could take these pods; this is {scheduler}'s plan")
    return scheduler


def _not_replaced(reader: Reader, live: list[Event], new: list[Event]) -> list[Event]:
    """The live objects, less each pod or Job that has a new one's name, and such a Job's pods."""
    names = set(filter(None, map(_name, new)))
    owners = {name for name in names if name.startswith("Job ")}
    replaced = sorted(names.intersection(map(_name, live)))
    kept = [each for each in live if _name(each) not in names and _owner(each) not in owners]
    if replaced:
        more = f" and {len(replaced) - 1} more" if len(replaced) > 1 else ""
        reader.gaps.append(f"in the cluster already, and taken as deleted: {replaced[0]}{more}")
    return kept


def _name(event: Event) -> str | None:
    match event:
        case PodUpdated(pod):
            return f"Pod {pod}"
        case EntryUpdated(Job(key)):
            return f"Job {key}"
    return None


def _owner(event: Event) -> str | None:
    match event:
        case PodUpdated(Pod(namespace=namespace, owners=(owner, *_))):
            return f"{owner.kind} {namespace}/{owner.name}"
    return None


def _simulate(reader: Reader, copy: ClusterCopy, pods: list[Pod]) -> WhatIfReport:
    try:
        rehearsal = Rehearsal(copy, timed=True)
    except OutOfTimeError as error:
        raise InputError("planning ran out of time: see --timeout") from error
    fates = [rehearsal.fate(pod) for pod in pods]
    reasons = {p.uid: rehearsal.why_unbound(p) for p in pods if not rehearsal.fate(p).node}
    try:
        rehearsal.play_until(lambda: all(fate.node for fate in fates))
    except OutOfTimeError:
        reader.gaps.append("planning ran out of time, so more may start later: see --timeout")
    for pod, fate in zip(pods, fates, strict=True):
        if pod.uid in reasons and fate.reason is None:
            fate.reason = ": ".join(reasons[pod.uid])
    evicted = rehearsal.evicted_for(frozenset(pod.uid for pod in pods))
    bound = sum(fate.node is not None for fate in fates)
    summary = {
        "nodes": len(rehearsal.state.views.rows),
        "pods": len(fates),
        "bound": bound,
        "pending": len(fates) - bound,
        "seconds": max(fate.bound_at_seconds or 0.0 for fate in fates),
    }
    return WhatIfReport(fates, evicted, summary)
