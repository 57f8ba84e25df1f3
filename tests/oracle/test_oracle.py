"""The scheduler against the brute-force oracle, and the oracle against planted bugs."""

import copy

import pytest

from tests.oracle.judge import Fault
from tests.oracle.run import Run, play
from tests.support.manifests import pod

SEEDS = [*range(200), 509, 623, 647, 973, 1194, 1335, 1828]  # The last reach rare corners.
AT_LEAST = {
    "preempt": 40,
    "reclaim": 40,
    "fair share": 3,
    "mixed sets": 2,
    "several victims": 6,
    "spare members": 10,
    "gang groups": 5,
    "slices": 8,
    "while victims linger": 3,
    "sets checked for a needless victim": 50,
    "gangs that wait at rest": 500,
}


def test_random_clusters_follow_the_model():
    failed, seen = play(SEEDS)
    if failed:
        pytest.fail(f"seeds {[run.seed for run in failed]} fail\n\n{failed[0]}", pytrace=False)
    assert {kind: seen[kind] for kind, least in AT_LEAST.items() if seen[kind] < least} == {}


def blind_to(field, *queues):
    class Blind(Run):
        def shown(self, manifest):
            manifest = copy.deepcopy(manifest)
            if not queues or manifest["metadata"]["name"] in queues:
                manifest["spec"].pop(field, None)
            return manifest

    return Blind


class OverlooksANode(Run):
    def shown(self, manifest):
        cordoned = manifest["metadata"]["name"] == "n2"
        return manifest | {"spec": {"unschedulable": True}} if cordoned else manifest


class LosesTheFreedRoom(Run):
    def remove(self, *names):
        for name in {*names} & {*self.leaving()}:
            thief = pod(f"thief-{name}", 1, scheduler="other", nodeName=self.core.bound[name])
            self.core.add(thief, run=False)
        super().remove(*names)


class FavoursTheNewest(Run):
    def shown(self, manifest):
        if manifest["kind"] != "Pod":
            return manifest
        return manifest | {"spec": manifest["spec"] | {"priority": len(self.judge.story)}}


@pytest.mark.parametrize(
    ("bug", "fault"),
    [
        pytest.param(blind_to("guarantee"), Fault.WAITS, id="never reclaims"),
        pytest.param(OverlooksANode, Fault.NEEDLESS, id="evicts beside an idle node"),
        pytest.param(LosesTheFreedRoom, Fault.IN_VAIN, id="loses the freed room"),
        pytest.param(blind_to("guarantee", "a"), Fault.UNLAWFUL, id="forgets one guarantee"),
        pytest.param(blind_to("guarantee"), Fault.PROTECTED, id="lets protected work borrow"),
        pytest.param(blind_to("limit"), Fault.LIMIT, id="ignores limits"),
        pytest.param(FavoursTheNewest, Fault.IN_TURN, id="lets equals evict each other"),
    ],
)
def test_a_planted_bug_is_caught(bug, fault):
    caught = (seed for seed in SEEDS if fault in bug(seed).play().judge.faults)
    assert any(not Run(seed).play().judge.faults for seed in caught)
