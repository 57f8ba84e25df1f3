"""Races Muster against kube-scheduler and a loop that only binds, and holds it to its targets.

Each race is on a fresh control plane. Rates depend on the machine and drift, so compare only the
ratios within one run. Linux only.
"""

import argparse
import os
import sys
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from muster.sandbox.binaries import BinariesUnavailableError
from muster.sandbox.control_plane import ControlPlaneError
from tests.bench.bindings import RaceError
from tests.bench.workloads import workloads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(workloads(None))
    parser.add_argument("released", help="the `muster` command of the first release")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--repeats", type=int, default=3, help="report the median of so many runs")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    print(f"On {len(os.sched_getaffinity(0))} cores; medians of {options.repeats}")
    missed = []
    for name in options.workloads:
        try:
            with workloads(options.released)[name] as workload:
                missed += [] if run(workload, options.repeats) else [name]
        except RaceError as error:
            print(f"  FAILED: {error}", flush=True)
            missed.append(name)
    sys.exit(f"Targets were missed in: {', '.join(missed)}." if missed else 0)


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
    except (BinariesUnavailableError, ControlPlaneError) as error:
        sys.exit(str(error))
