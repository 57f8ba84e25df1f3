"""`muster simulate --from-cluster` for a change that brings no pod: what it does to other work."""

import copy
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct, structs

from muster.cli.copying import identity, live_manifests
from muster.cli.simulate import lost_hours, summary_of
from muster.cli.terminal import print_table, short_duration
from muster.framework import Framework
from muster.kube import kinds
from muster.kube.reading import Reader
from muster.model.errors import InputError, counted
from muster.model.owners import OwnerObject
from muster.simulator.admission import admit
from muster.simulator.cluster_copy import ClusterCopy
from muster.simulator.comparison import Future, Loss, Outcome, losses, outcomes
from muster.simulator.controllers.operators.manager import OPERATORS
from muster.simulator.manifests import Manifest
from muster.simulator.rehearsal import OutOfTimeError
from muster.simulator.simulation import Fate
from muster.state.events import NodeUpdated, entries_in


class CapacityReport(Struct, frozen=True):
    pods: list[Fate]
    evicted: list[Loss]
    summary: dict[str, float]
    workloads: list[Outcome]
    spared: list[Loss]

    def print_tables(self) -> None:
        starting = [each for each in self.workloads if each.starts_at_seconds is not None]
        waiting = [each for each in self.workloads if each.starts_at_seconds is None]
        starting.sort(key=lambda each: (not each.changed, each.starts_at_seconds))
        _print_outcomes("STARTS", starting)
        _print_losses("EVICTED", self.evicted)
        _print_losses("SPARED", self.spared)
        _print_outcomes("STILL WAITS", sorted(waiting, key=lambda each: not each.changed))
        count, waits = self.summary, {(each.kind, each.namespace, each.name) for each in waiting}
        evictions = "Nothing would be evicted"
        if self.evicted:
            caused = f"{count['evictedByChange']} of {counted(len(self.evicted), 'eviction')}"
            evictions = f"It causes {caused}{lost_hours(count['lostGpuHours'])}"
        print(
            f"The change starts {counted(int(count['sooner']), 'pod')} sooner and delays "
            f"{count['delayed']}; {counted(len(waits), 'workload')} would still wait. "
            f"{evictions}. Nothing was changed."
        )


async def compare(
    reader: Reader, before: ClusterCopy, after: ClusterCopy, defaults: Sequence[Manifest]
) -> CapacityReport:
    """`defaults` are the cluster's Namespaces and PriorityClasses."""
    owners = await _suspended_owners(reader, after)
    try:
        old, new = _play(*(_with_operators(each, owners, defaults) for each in (before, after)))
    except InputError as error:
        if not owners:
            raise
        reader.gaps.append(f"suspended owners are played without their pods: {error}")
        old, new = _play(before, after)
    if old.timed_out or new.timed_out:
        reached = short_duration(min(each.elapsed for each in (old, new) if each.timed_out))
        reader.gaps.append(f"planning ran out of time, so it holds for {reached}: see --timeout")
    workloads = list(outcomes(old, new))
    stopped = sorted(
        losses(old, new), key=lambda each: (not each.changed, each.namespace, each.name)
    )
    evicted = [each for each in stopped if each.at_seconds is not None]
    fates = [fate for each in new.workloads.values() for fate in each.pods.values()]
    lost = (new.lost_gpu_hours.get(uid, 0.0) for uid in new.losses)
    sooner = sum(each.pods for each in workloads if _is_sooner(each))
    summary = summary_of(new, fates, lost) | {
        "sooner": sooner,
        "delayed": sum(each.pods for each in workloads if each.changed) - sooner,
        "evictedByChange": sum(each.changed for each in evicted),
    }
    spared = [each for each in stopped if each.at_seconds is None]
    return CapacityReport(fates, evicted, summary, workloads, spared)


def _play(before: ClusterCopy, after: ClusterCopy) -> tuple[Future, Future]:
    """Both from the same moment. The first has half of the time for planning."""
    old, new = (
        {e.node.name: e.node.taints for e in each.objects if isinstance(e, NodeUpdated)}
        for each in (before, after)
    )
    added = {name: [t for t in new[name] if t not in old.get(name, ())] for name in new}
    halfway = time.monotonic() + after.seconds_left() / 2
    before = structs.replace(before, now=after.now, seconds_left=lambda: halfway - time.monotonic())
    try:
        return Future(before), Future(after, added)
    except OutOfTimeError as error:
        raise InputError("planning ran out of time: see --timeout") from error


async def _suspended_owners(reader: Reader, cluster: ClusterCopy) -> list[Manifest]:
    owners = (each for each in entries_in(cluster.objects, OwnerObject) if each.kind in OPERATORS)
    waiting = {each.uid: each.kind for each in owners if each.waits and not each.parent}
    watched = kinds.watched(Framework(cluster.config)) if waiting else ()
    found = await live_manifests(reader, *(k for k in watched if k.name in waiting.values()))
    return [each for each in found if each.metadata["uid"] in waiting]


def _with_operators(
    cluster: ClusterCopy, owners: list[Manifest], defaults: Sequence[Manifest]
) -> ClusterCopy:
    """Each owner gets its operator's stand-in, which creates its pods once it is admitted."""
    framework, objects = Framework(cluster.config), cluster.objects
    made = []
    for each in owners:
        with suppress(InputError):  # The owner is then listed without pods.
            made += admit([copy.deepcopy(each)], defaults, framework).events
    again = set(map(identity, made)) - {None}
    return cluster.holding([*(each for each in objects if identity(each) not in again), *made])


def _is_sooner(outcome: Outcome) -> bool:
    at, otherwise = outcome.starts_at_seconds, outcome.without_change_seconds
    return at is not None and (otherwise is None or at < otherwise)


def _print_outcomes(heading: str, some: list[Outcome]) -> None:
    rows = [
        (
            f"{each.kind} {each.namespace}/{each.name}",
            each.queue or "-",
            str(each.pods or "-"),
            *_times(each.starts_at_seconds, each.without_change_seconds, "waits"),
            each.reason or "",
        )
        for each in some
    ]
    _print((heading, "QUEUE", "PODS"), rows)


def _print_losses(heading: str, some: list[Loss]) -> None:
    rows = [
        (
            f"{each.namespace}/{each.name}",
            each.node,
            each.queue or "-",
            *_times(each.at_seconds, each.without_change_seconds, "runs"),
            each.reason,
        )
        for each in some
    ]
    _print((heading, "NODE", "QUEUE"), rows)


def _print(headings: tuple[str, ...], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print_table((*headings, "WITH THE CHANGE", "WITHOUT", "REASON"), rows)
        print()


def _times(at: float | None, otherwise: float | None, never: str) -> tuple[str, str]:
    def when(seconds: float | None) -> str:
        return never if seconds is None else f"in {short_duration(seconds)}" if seconds else "now"

    return when(at), "the same" if at == otherwise else when(otherwise)
