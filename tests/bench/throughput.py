"""Races Muster against kube-scheduler and a loop that only binds, and holds it to its targets.

Each race is on a fresh control plane. Rates depend on the machine and drift, so compare only the
ratios within one run. Linux only.
"""

import argparse
import os
import sys
from functools import partial
from statistics import median
from typing import NamedTuple

import uvloop
from msgspec import structs
from rich import box
from rich.console import Console
from rich.table import Table

from muster.sandbox.binaries import BinariesUnavailableError
from muster.sandbox.control_plane import ControlPlaneError, control_plane
from tests.bench.backlog import Backlog
from tests.bench.claims import Claims
from tests.bench.contenders import BIND_ONLY, CONTENDERS, KUBE_SCHEDULER, MUSTER_NAME, run_muster
from tests.bench.job_sets import JobSets
from tests.bench.race import RaceError, race
from tests.bench.scaling import simulate
from tests.bench.steady import trickle

GANGS, SINGLES = "muster, gangs of 8", "muster, single pods"

DRAIN_ROWS = {
    "pods_per_second": "pods/s",
    "bound_seconds": "seconds, first binding to last",
    "cpu_ms_per_pod": "CPU per pod, ms",
    "peak_memory_mib": "peak memory, MiB",
    "writes_per_pod": "API writes per pod",
    "drained_seconds": "once Events have drained: seconds",
    "drained_cpu_ms_per_pod": "  CPU per pod, ms",
    "drained_writes_per_pod": "  API writes per pod",
    "startup_seconds": "seconds from start to first binding",
}
STEADY_ROWS = {"median_ms": "median latency, ms", "p99_ms": "p99 latency, ms"}
SIMULATE_ROWS = {"cpu_ms_per_pod": "CPU per pod, ms", "memory_kib_per_pod": "peak KiB per pod"}


class Target(NamedTuple):
    """A bound on one figure of an entrant, as a multiple of a rival's."""

    entrant: str
    rival: str
    field: str
    least: float = 0.0
    most: float = float("inf")


class Workload(NamedTuple):
    title: str
    entrants: dict  # Each name's way to run once.
    rows: dict
    targets: list


def on_fresh_plane(measure, backlog, name):
    with control_plane() as plane:
        return uvloop.run(measure(plane, backlog, name, CONTENDERS[name]))


def drain(nodes, pods, *, compares_memory=False):
    backlog, run = Backlog(nodes, pods, gang_size=8), partial(on_fresh_plane, race)
    singles = structs.replace(backlog, gang_size=1)
    entrants = {
        GANGS: partial(run, backlog, MUSTER_NAME),
        SINGLES: partial(run, singles, MUSTER_NAME),
        **{name: partial(run, singles, name) for name in (KUBE_SCHEDULER, BIND_ONLY)},
    }
    targets = []
    for name in (GANGS, SINGLES):
        targets += [
            Target(name, KUBE_SCHEDULER, "pods_per_second", least=2.5),
            Target(name, BIND_ONLY, "pods_per_second", least=0.7),
            Target(name, KUBE_SCHEDULER, "cpu_ms_per_pod", most=1 / 3),
            *[Target(name, KUBE_SCHEDULER, "peak_memory_mib", most=1)] * compares_memory,
        ]
    return Workload(f"{pods:,} one-GPU pods onto {nodes:,} nodes", entrants, DRAIN_ROWS, targets)


def duel(title, measure, backlog, rival, rows, fields, most=1.5):
    names = MUSTER_NAME, rival
    entrants = {name: partial(on_fresh_plane, measure, backlog, name) for name in names}
    return Workload(title, entrants, rows, [Target(*names, each, most=most) for each in fields])


def owners(nodes, pods):
    """The same JobSets twice: their pods name their gangs, or Muster reads their owners."""

    def run_once(*flags):
        backlog = JobSets(nodes, pods, gang_size=8, annotated=not flags)
        with control_plane() as plane:
            return uvloop.run(
                race(plane, backlog, MUSTER_NAME, lambda _: run_muster(plane, *flags))
            )

    by_owner, by_annotation = "gangs from owners", "gangs by annotation"
    return Workload(
        f"{pods:,} pods in JobSets of 8 onto {nodes:,} nodes",
        {by_owner: partial(run_once, "--gangs-from-owners"), by_annotation: run_once},
        DRAIN_ROWS,
        [Target(by_owner, by_annotation, "cpu_ms_per_pod", most=1.1)],
    )


def scaling():
    sizes = {"500 nodes, 15,000 pods": (500, 15_000), "5,000 nodes, 150,000 pods": (5_000, 150_000)}
    small, large = sizes
    return Workload(
        "muster simulate",
        {name: partial(simulate, *size) for name, size in sizes.items()},
        SIMULATE_ROWS,
        [
            Target(large, small, "cpu_ms_per_pod", most=2),
            Target(large, small, "memory_kib_per_pod", most=1),
        ],
    )


WORKLOADS = {
    "drain": drain(1_000, 5_000),
    "large": drain(5_000, 10_000, compares_memory=True),
    "gang": duel(
        "One gang of 1,024 pods on 1,000 nodes",
        race,
        Backlog(1_000, 1_024, gang_size=1_024),
        BIND_ONLY,
        DRAIN_ROWS,
        ["bound_seconds"],
    ),
    "steady": duel(
        "50 single pods a second on 1,000 nodes, from creation to binding",
        trickle,
        Backlog(1_000, 1_000, gang_size=1),
        KUBE_SCHEDULER,
        STEADY_ROWS,
        STEADY_ROWS,
    ),
    "claims": duel(
        "2,000 pods with a ResourceClaim each onto 500 nodes of 8 devices",
        race,
        Claims(500, 2_000, gang_size=1),
        KUBE_SCHEDULER,
        DRAIN_ROWS,
        ["bound_seconds", "cpu_ms_per_pod"],
        most=0.5,
    ),
    "owners": owners(1_000, 5_000),
    "simulate": scaling(),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="report the median of so many runs")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    print(f"On {len(os.sched_getaffinity(0))} cores; medians of {options.repeats}")
    met = [run(WORKLOADS[name], options.repeats) for name in options.workloads]
    sys.exit(0 if all(met) else "Some targets were missed.")


def run(workload, repeats):
    print(f"\n{workload.title}", flush=True)
    results = {name: [] for name in workload.entrants}
    field, label = next(iter(workload.rows.items()))
    # They take turns, so that a slow spell of the machine does not fall on one of them alone.
    for name in list(results) * repeats:
        results[name].append(workload.entrants[name]())
        print(f"  {name}: {label} {getattr(results[name][-1], field):.2f}", flush=True)

    def figure(name, field):
        return median(getattr(each, field) for each in results[name])

    table = Table("", *results, box=box.SIMPLE)
    for field, label in workload.rows.items():
        table.add_row(label, *(f"{figure(name, field):.2f}" for name in results))
    Console(width=120).print(table)
    met = []
    for entrant, rival, field, least, most in workload.targets:
        ratio = figure(entrant, field) / figure(rival, field)
        met.append(least <= ratio <= most)
        bound = f"at least {least:.2f}" if least else f"at most {most:.2f}"
        verdict = "ok" if met[-1] else "MISSED"
        print(f"  {entrant}: {workload.rows[field]} is {ratio:.2f}x {rival} ({bound}): {verdict}")
    return all(met)


if __name__ == "__main__":
    try:
        main()
    except (BinariesUnavailableError, ControlPlaneError, RaceError) as error:
        sys.exit(str(error))
