"""Times the planning of one reclaim, on clusters of growing size.

Every GPU is held by a one-GPU job on borrowed quota, and a gang needs a tenth of the nodes whole.
"""

import argparse
import sys
import time
from itertools import pairwise
from statistics import median

import msgspec

from muster.cycle.run import run_to_end
from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.state.events import LeadershipGained
from muster.state.state import State
from tests.support.manifests import gang, nodes, pod, queue

CARDS = 8
NOW = 1_800_000_000.0
# How much worse than linear the growth from one size to the next may be.
MOST_EXCESS = 1.5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[50, 500, 5000])
    sizes = parser.parse_args().nodes
    print("Planning a reclaim, in CPU seconds, median of three\nnodes  victims  seconds  ms a node")
    per_node = []
    for size in sizes:
        seconds = median(plan(size) for _ in range(3))
        per_node.append(seconds / size)
        print(f"{size:>5} {size // 10 * CARDS:>8} {seconds:>8.3f} {1000 * per_node[-1]:>10.2f}")
    linear = all(larger <= MOST_EXCESS * smaller for smaller, larger in pairwise(per_node))
    print("The growth is about linear: ok" if linear else "The growth is worse than linear: FAILED")
    sys.exit(0 if linear else 1)


def plan(size):
    """From taking the gang off the queue to the committed plan, with every cache cold."""
    state = State(Framework(Config()), ["muster"])
    borrowed = (
        pod(f"job-{number}", 1, nodeName=f"n{number % size + 1}") for number in range(size * CARDS)
    )
    claimant = gang("claimant", [CARDS] * (size // 10), settings={"queue": "owner"})
    for kind, manifests in (
        (kinds.QUEUE, [queue("owner", guarantee=size * CARDS)]),
        (kinds.NODE, nodes(size, CARDS)),
        (kinds.POD, [*borrowed, *claimant]),
    ):
        for manifest in manifests:
            metadata = manifest["metadata"]
            metadata |= {"uid": metadata["name"]} | ({"namespace": "x"} if kind.namespaced else {})
            state.apply(kind.updated(msgspec.json.encode(manifest)), NOW)
    state.apply(LeadershipGained(0), NOW)
    state.settle(NOW)

    start = time.process_time()
    attempt = state.open_attempt(NOW)
    outcome = state.close_attempt(run_to_end(state.framework, attempt.context), "plan", NOW)
    seconds = time.process_time() - start
    if len(getattr(outcome, "victims", ())) != size // 10 * CARDS:
        raise RuntimeError(f"expected a plan with no needless victim, not {outcome}")
    return seconds


if __name__ == "__main__":
    main()
