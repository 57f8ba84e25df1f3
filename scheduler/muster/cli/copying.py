"""Takes the read-only copy of a live cluster that `explain` and `simulate` plan on."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.reading import Reader, kind_named
from muster.kube.schedulers import Scheduler
from muster.kube.stored_usage import stored_gpu_hours, stored_history
from muster.model.errors import InputError
from muster.model.pods import Pod
from muster.model.queues import Queue
from muster.simulator.cluster_copy import ClusterCopy, with_pods_to_come
from muster.simulator.controllers.job_specs import read_job_spec
from muster.simulator.manifests import Manifest
from muster.state.events import (
    EntryUpdated,
    Event,
    NodeUpdated,
    PodUpdated,
    UsageLoaded,
    entries_in,
)


def published_config(scheduler: Scheduler) -> Config:
    try:
        config = Config.parse(scheduler.published.config)
        Framework(config)
    except InputError as error:
        raise InputError(f"the config of {scheduler} cannot be used here: {error}") from error
    return config


def device_kinds(framework: Framework) -> list[kinds.Kind]:
    """Those of the plugin that is in charge of device claims."""
    plugin = framework.amender and framework.amender[0]
    own = {(kind.api_version, kind.name) for kind, by in framework.kinds.items() if by == plugin}
    return [kind for kind in kinds.watched(framework) if (kind.api_version, kind.name) in own]


async def read_objects(
    reader: Reader,
    scheduler: Scheduler | None,
    framework: Framework,
    asked: Sequence[Pod],
    changed: Sequence[Event] = (),
) -> list[Event]:
    """All or nothing, since a plan that leaves out a kind could be wrong without showing it.

    `asked` are the pods that the plan is made for, and `changed` what will be added to it.
    """
    devices = device_kinds(framework)
    watched = [kind for kind in kinds.watched(framework) if str(kind) not in map(str, devices)]
    objects: list[Event] = []
    for kind in watched:
        if kind.needed_by is None:
            objects += await _read_kind(reader, kind)
    # What only the Job controller reads: when a Job's pod ends, another may take its place.
    objects += map(EntryUpdated, await reader.objects(kind_named("Job"), read_job_spec))
    objects = with_pods_to_come(objects)
    pods = [event.pod for event in objects if isinstance(event, PodUpdated)]
    waiting = [*asked, *(pod for pod in pods if not pod.node)]
    # The claims of running pods count too, since their queues pay for them.
    if any(pod.shape.device_claims for pod in asked):
        objects += [event for kind in devices for event in await reader.events(kind)]
    elif any(pod.shape.device_claims and not pod.finished for pod in pods):
        objects += await reader.permitted_events(devices)
    for kind in watched:
        if kind.needed_by and any(map(kind.needed_by, waiting)):
            objects += await _read_kind(reader, kind)
    if scheduler:
        objects += await stored_history(reader, scheduler)
    if scheduler and any(each.budget for each in entries_in((*objects, *changed), Queue)):
        objects += await _spending(reader, scheduler)
    return objects


async def _spending(reader: Reader, scheduler: Scheduler) -> list[Event]:
    """Without it, a budget is spent only where its Queue's status says so."""
    try:
        stored = await stored_gpu_hours(reader, scheduler.namespace, scheduler.name)
    except InputError as error:
        reader.gaps.append(f"budgets leave out what has been spent so far: {error}")
        return []
    return [UsageLoaded(stored)] if stored else []


async def _read_kind(reader: Reader, kind: kinds.Kind) -> list[Event]:
    may_lack = kind.optional and not kind.owns_pods  # Without its owner, no pod would be planned.
    return await (reader.permitted_events([kind]) if may_lack else reader.events(kind))


async def live_manifests(reader: Reader, *wanted: kinds.Kind) -> list[Manifest]:
    decode = msgspec.json.Decoder(dict[str, Any]).decode
    return [
        Manifest("the cluster", {"apiVersion": kind.api_version, "kind": kind.name} | body)
        for kind in wanted
        for body in await reader.objects(kind, decode)
    ]


def identity(event: Event) -> tuple[type, str] | None:
    """Equal for two versions of a node, or of a catalog's entry."""
    if isinstance(event, NodeUpdated):
        return type(event.node), event.node.name
    return (type(event.entry), event.entry.key) if isinstance(event, EntryUpdated) else None


def copy_of(
    objects: list[Event], config: Config, names: tuple[str, ...], timeout_seconds: float
) -> ClusterCopy:
    deadline = time.monotonic() + timeout_seconds
    return ClusterCopy(objects, config, names, time.time(), lambda: deadline - time.monotonic())
