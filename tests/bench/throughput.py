"""Races Muster against kube-scheduler and a loop that only binds.

Each drains the same backlog on a fresh control plane, timed from its first binding to its last.
Rates depend on the machine and drift, so compare only the ratios within one run. Linux only.
"""

import argparse
import os
import sys
from statistics import median

import uvloop
from rich import box
from rich.console import Console
from rich.table import Table

from muster.sandbox.binaries import BinariesUnavailableError
from muster.sandbox.control_plane import ControlPlaneError, control_plane
from tests.bench.backlog import GPUS_PER_NODE, Backlog
from tests.bench.contenders import CONTENDERS, KUBE_SCHEDULER, MUSTER_NAME
from tests.bench.race import RaceError, race

TARGET_RATIO = 2

SECTIONS = {
    "At the last binding": [
        ("pods/s", "pods_per_second", ".0f"),
        ("seconds since the first binding", "bound_seconds", ".1f"),
        ("CPU per pod, ms", "cpu_ms_per_pod", ".2f"),
        ("peak memory, MiB", "peak_memory_mib", ".0f"),
        ("API writes per pod", "writes_per_pod", ".2f"),
    ],
    "Once Events have drained": [
        ("seconds since the first binding", "drained_seconds", ".1f"),
        ("CPU per pod, ms", "drained_cpu_ms_per_pod", ".2f"),
        ("API writes per pod", "drained_writes_per_pod", ".2f"),
    ],
    "Also": [
        ("seconds from start to first binding", "startup_seconds", ".1f"),
        ("the observer's CPU per pod, ms", "observer_cpu_ms_per_pod", ".2f"),
    ],
}


def main():
    options = parse_options()
    backlog = Backlog(options.nodes, options.pods, options.gang_size)
    print(
        f"{backlog.pods} one-GPU pods (gangs of {backlog.gang_size} for Muster) onto "
        f"{backlog.nodes} nodes, on {len(os.sched_getaffinity(0))} cores; "
        f"median of {options.repeats}"
    )
    results = run_races(backlog, options.contenders, options.repeats)
    Console().print(tabulate(results))

    rates = {name: median(run.pods_per_second for run in runs) for name, runs in results.items()}
    if (ours := rates.pop(MUSTER_NAME, None)) is None:
        return
    for name, rate in rates.items():
        print(f"{MUSTER_NAME} runs at {ours / rate:.2f}x the rate of {name}")
    if ours < TARGET_RATIO * rates.get(KUBE_SCHEDULER, 0):
        sys.exit(f"That is under the target of {TARGET_RATIO}x {KUBE_SCHEDULER}.")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=5000)
    parser.add_argument("--gang-size", type=int, default=8, help="1 means plain pods")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of so many runs")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    if min(options.nodes, options.pods, options.gang_size, options.repeats) < 1:
        parser.error("every number must be at least 1")
    if options.pods > options.nodes * GPUS_PER_NODE:
        parser.error(f"{options.pods} pods do not fit on {options.nodes} nodes")
    return options


def run_races(backlog, names, repeats):
    results = {name: [] for name in names}
    # They take turns, so that a slow spell of the machine does not fall on one of them alone.
    for name in list(results) * repeats:
        with control_plane() as plane:
            result = uvloop.run(race(plane, backlog, name, CONTENDERS[name]))
        print(f"  {name}: {result.pods_per_second:.0f} pods/s", flush=True)
        results[name].append(result)
    return results


def tabulate(results):
    table = Table("", box=box.SIMPLE)
    for name in results:
        table.add_column(name, justify="right")
    for title, rows in SECTIONS.items():
        table.add_row(title, style="bold")
        for label, field, style in rows:
            medians = (median(getattr(run, field) for run in runs) for runs in results.values())
            table.add_row(f"  {label}", *(format(value, style) for value in medians))
    return table


if __name__ == "__main__":
    try:
        main()
    except (BinariesUnavailableError, ControlPlaneError, RaceError) as error:
        sys.exit(str(error))
