"""Times the planning of a gang in blocks of ranks, against the same gang with no topology.

Each member takes a whole node. The nodes are in zones, spines and racks whose names repeat, and
a third of them, drawn at random, are busy.
"""

import argparse
import gc
import random
import sys
import time
from statistics import median

import msgspec

from muster.cycle.run import run_to_end
from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.state.events import LeadershipGained
from muster.state.state import State
from tests.support.manifests import gang, node, pod

CARDS, BLOCK, RACK, SPINE, ZONE = 8, 8, 18, 18 * 14, 18 * 14 * 5
NOW = 1_800_000_000.0
MOST_TIMES = 3.0
ROUNDS = 5
BLOCKS = {"subgroup-size": str(BLOCK), "subgroup-topology": "zone,spine,rack"}
VARIANTS = {
    "no topology": {},
    "each block in a rack": BLOCKS,
    "and the gang in few spines": BLOCKS | {"preferred-topology": "zone,spine"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--pods", type=int, default=1024)
    options = parser.parse_args()
    seconds = {name: [] for name in VARIANTS}
    for _ in range(ROUNDS):
        for name, settings in VARIANTS.items():
            seconds[name].append(plan(options.nodes, options.pods, settings))
    print(f"Planning {options.pods} pods on {options.nodes} nodes, median of {ROUNDS}")
    print(f"{'':<28} CPU seconds  times")
    ratios = []
    for name, each in seconds.items():
        ratios.append(median(each) / median(seconds["no topology"]))
        print(f"{name:<28} {median(each):>11.3f} {ratios[-1]:>6.2f}")
    passed = max(ratios) <= MOST_TIMES
    print(f"At most {MOST_TIMES:g} times as long: {'ok' if passed else 'FAILED'}")
    sys.exit(0 if passed else 1)


def plan(node_count, pod_count, settings):
    """From taking the gang off the queue to the committed plan."""
    state, chance = State(Framework(Config()), ["muster"]), random.Random(0)
    busy = chance.sample(range(node_count), node_count // 3)
    apply(
        state,
        kinds.NODE,
        (node(f"n{at}", gpus=CARDS, labels=labels(at)) for at in range(node_count)),
    )
    apply(state, kinds.POD, (pod(f"busy-{at}", CARDS, nodeName=f"n{at}") for at in busy))
    state.apply(LeadershipGained(0), NOW)
    # One pod goes first, since a running scheduler has its columns of nodes cached.
    timed(state, [pod("first", CARDS)])
    members = gang("g", [CARDS] * pod_count, settings=settings)
    for rank, member in enumerate(members):
        member["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"] = str(rank)
    outcome, seconds = timed(state, members)
    places = {
        int(each.pod.name[2:]): int(each.node[1:]) for each in getattr(outcome, "placements", ())
    }
    racks = {(rank // BLOCK, at // RACK) for rank, at in places.items()}
    if len(places) != pod_count or (settings and len(racks) != pod_count // BLOCK):
        raise RuntimeError("expected a plan for every pod, with each block in one rack")
    return seconds


def labels(at):
    return {
        "zone": str(at // ZONE),
        "spine": str(at % ZONE // SPINE),
        "rack": str(at % SPINE // RACK),
    }


def apply(state, kind, manifests):
    for manifest in manifests:
        metadata = manifest["metadata"]
        metadata |= {"uid": metadata["name"]} | ({"namespace": "x"} if kind.namespaced else {})
        state.apply(kind.updated(msgspec.json.encode(manifest)), NOW)


def timed(state, pods):
    apply(state, kinds.POD, pods)
    state.settle(NOW)
    gc.collect()
    start = time.process_time()
    attempt = state.open_attempt(NOW)
    outcome = state.close_attempt(
        run_to_end(state.framework, attempt.context), pods[0]["metadata"]["name"], NOW
    )
    return outcome, time.process_time() - start


if __name__ == "__main__":
    main()
