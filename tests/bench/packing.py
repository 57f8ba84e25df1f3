"""Measures how much GPU Muster allocates on public traces, beside the published results.

The traces are Alibaba's cluster-trace-gpu-v2023, and the published figures are those of Weng et
al., "Beware of Fragmentation", USENIX ATC 2023. No result depends on the machine or its load.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

from tests.bench.replay import LAST_PERCENT, NODE_LIST, replay

FIRST_SEED = 42
BEST_FIT, MUSTER = "best-fit", "muster"
# Best-fit is the same policy as the paper's, so a wider gap would mean that the replay differs.
TOLERANCE = 0.5

# Allocation at 100% and at 130% arrived. Muster is set against the paper's own policy, FGD.
PUBLISHED = {
    "default": {BEST_FIT: (92.86, 93.08), MUSTER: (95.23, 95.39)},
    "gpushare100": {BEST_FIT: (84.62, 85.01), MUSTER: (86.64, 86.90)},
    "gpuspec20": {BEST_FIT: (88.46, 93.30), MUSTER: (94.66, 94.84)},
}
ROW = "{:<12} {:<9} {:>6} {:>6} {:>12}   {:<8} {:>6} {:>6}   {}"


def main():
    options = parse_options()
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    print(f"GPU allocated, in %, by how much has arrived; mean of {len(seeds)} seeds")
    print(ROW.format("trace", "policy", "100%", "130%", "seeds, 130%", "paper", "100%", "130%", ""))
    with ProcessPoolExecutor(options.workers) as pool:

        def start(trace, policy):
            strategy = None if policy == MUSTER else policy
            return [pool.submit(replay, options.folder, trace, seed, strategy) for seed in seeds]

        runs = {
            (trace, policy): start(trace, policy)
            for trace in options.traces
            for policy in options.policies
        }
        passed = [report(*key, [run.result() for run in each]) for key, each in runs.items()]
    sys.exit(0 if all(passed) else 1)


def report(trace, policy, curves):
    """Print one row, and return whether it meets its target."""
    finals = [curve[LAST_PERCENT] for curve in curves]
    ours = fmean(curve[100] for curve in curves), fmean(finals)
    theirs = PUBLISHED[trace][policy]
    gap = ours[-1] - theirs[-1]
    passed = abs(gap) <= TOLERANCE if policy == BEST_FIT else gap > 0
    row = ROW.format(
        trace,
        policy,
        *(f"{figure:.2f}" for figure in ours),
        f"{min(finals):.2f}-{max(finals):.2f}",
        "BestFit" if policy == BEST_FIT else "FGD",
        *(f"{figure:.2f}" for figure in theirs),
        f"{gap:+.2f} {'ok' if passed else 'FAILED'}",
    )
    print(row, flush=True)
    return passed


def parse_options():
    policies = [BEST_FIT, MUSTER]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the traces' CSV files are")
    parser.add_argument("--traces", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--policies", nargs="+", choices=policies, default=policies)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--workers", type=int, help="processes; by default one for each core")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    for name in (NODE_LIST, *(f"openb_pod_list_{trace}.csv" for trace in options.traces)):
        if not (options.folder / name).is_file():
            parser.error(f"{options.folder} has no {name}; see docs/packing.md")
    return options


if __name__ == "__main__":
    main()
