"""Compares strict FIFO, greedy placement and the default on one simulated week.

No result depends on the machine or its load.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean, median
from typing import NamedTuple

from tests.bench.week import CARDS, HOUR, LARGE, WEEK, Week, workload

FIFO, GREEDY, DEFAULT = "strict FIFO", "greedy", "default"
# Both take gangs in order of age. Greedy passes over those that do not fit, and FIFO waits.
BY_AGE = {
    "actions": "allocate",
    "tiers": [{"plugins": [{"name": "priority"}, {"name": "packing"}]}],
}
MOST_POINTS_BELOW_GREEDY = 1
MOST_TIMES_FIFOS_WAIT = 1.2
ROW = "{:>4} {:<12} {:>10} {:>8} {:>8} {:>13} {:>12}"


class Result(NamedTuple):
    allocation: float  # In percent of the week's GPU time. The rest are waits, in hours.
    median: float
    mean: float
    large_median: float
    large_worst: float


def main():
    options = parse_options()
    print(f"A week on {options.nodes} nodes of {CARDS} GPUs at {options.load:.0%} offered load.")
    print(f"Waits are in hours. A large gang has at least {LARGE} GPUs.")
    print(ROW.format("seed", "policy", "allocated", "median", "mean", "large: median", "worst"))
    with ProcessPoolExecutor() as pool:
        runs = {
            seed: {name: pool.submit(play, name, seed, options) for name in (DEFAULT, GREEDY, FIFO)}
            for seed in options.seeds
        }
        passed = [
            report(seed, {k: v.result() for k, v in run.items()}) for seed, run in runs.items()
        ]
    sys.exit(0 if all(passed) else 1)


def play(policy, seed, options):
    jobs = workload(seed, options.nodes, options.load, options.declared, options.teams)
    Week(options.nodes, {} if policy == DEFAULT else BY_AGE, in_turn=policy == FIFO).run(jobs)
    used = sum(job.gpus * min(max(WEEK - job.starts, 0), job.seconds) for job in jobs)
    waits = [(job.starts - job.arrives) / HOUR for job in jobs]
    large = [wait for job, wait in zip(jobs, waits, strict=True) if job.gpus >= LARGE]
    allocation = 100 * used / (options.nodes * CARDS * WEEK)
    return Result(allocation, median(waits), fmean(waits), median(large), max(large))


def report(seed, results):
    for policy, (allocation, *waits) in results.items():
        print(ROW.format(seed, policy, f"{allocation:.1f}%", *(f"{wait:.2f}" for wait in waits)))
    points = results[DEFAULT].allocation - results[GREEDY].allocation
    ratio = results[DEFAULT].large_worst / results[FIFO].large_worst
    passed = points >= -MOST_POINTS_BELOW_GREEDY and ratio <= MOST_TIMES_FIFOS_WAIT
    print(
        f"     The default allocates {points:+.1f} points against greedy, and its worst wait for a "
        f"large gang is {ratio:.2f}x FIFO's: {'ok' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--load", type=float, default=0.9)
    parser.add_argument("--declared", type=float, default=0.7, help="share with a max-runtime")
    parser.add_argument("--teams", type=int, default=4, help="namespaces, which share fairly")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    return parser.parse_args()


if __name__ == "__main__":
    main()
