"""What many distinct claims cost the scheduler, and what those that get no survey count as."""

import pytest

from muster.model import limits
from muster.model.causes import Reason
from muster.model.resources import CLAIMED_GPU, GPU_PARTS
from muster_plugins.devices.selectors import Selector
from tests.support.claims import (
    A100,
    H100,
    Claiming,
    card,
    claim,
    device_nodes,
    having,
    resource_slice,
    sharing,
    wanted,
)
from tests.support.manifests import node, pod

NODES, CARDS = 6, 2


def slice_with_uuids(name):
    return resource_slice(name, [card(f"gpu-{n}", uuid=f"{name}-{n}") for n in range(CARDS)])


def cluster():
    names = [f"n{n}" for n in range(NODES)]
    return Claiming(*(node(name, gpus=0) for name in names), *map(slice_with_uuids, names))


def pinned(name, uuid=None):
    return [claim(name, wanted(1, having("uuid", uuid or name))), pod(name, **sharing(name))]


@pytest.fixture
def evaluations(monkeypatch):
    """The devices whose `uuid` a selector has been asked about."""
    asked, verdict = [], Selector.verdict

    def counting(self, device, spend):
        if any("uuid" in path for path in self.reads):
            asked.append(device.id)
        return verdict(self, device, spend)

    monkeypatch.setattr(Selector, "verdict", counting)
    return asked


@pytest.fixture
def no_surveys(monkeypatch):
    monkeypatch.setattr(limits, "SURVEYED_REQUESTS", 0)


def test_events_evaluate_only_a_few_of_a_namespaces_selectors(evaluations):
    core = cluster()
    core.add(*(each for n in range(60) for each in pinned(f"absent-{n}")), run=False)
    core.add(*pinned("last", "n3-1"), run=False)
    core.state.settle(core.now)
    assert len(evaluations) == limits.SURVEYED_REQUESTS * NODES * CARDS
    evaluations.clear()
    core.add(node("new", gpus=0), slice_with_uuids("new"), run=False)
    core.state.settle(core.now)
    assert len(evaluations) == limits.SURVEYED_REQUESTS * CARDS
    core.run()
    assert (core.devices, core.used()) == ({"last": ["n3/gpu-1"]}, 1)


def test_claims_that_come_and_go_are_not_all_surveyed(evaluations):
    core = cluster()
    for name in (f"brief-{n}" for n in range(60)):
        core.add(*pinned(name), run=False)
        core.delete("Pod", name, run=False)
    assert 0 < len(evaluations) <= (limits.SURVEYED_REQUESTS + 1) * NODES * CARDS


def test_selectors_count_toward_the_budget_of_a_cycle(no_surveys):
    core, steps = cluster(), []
    for name in ("first", "second"):  # The second finds the answers in the cache.
        core.add(claim(name, wanted(1, having("uuid", "none"))), pod(name, **sharing(name)))
        steps.append(core.framework.stopwatch.steps)
        core.delete("Pod", name)
    assert steps[0] - steps[1] == NODES


@pytest.mark.parametrize(
    ("alternatives", "least", "most", "gets"),
    [
        ([wanted(2, having("productName", A100))], 2, 2, 2),
        ([wanted(None, having("productName", H100))], 1, 4, 2),
        ([wanted(3, having("productName", H100)), wanted(1)], 1, 3, 1),
        ([wanted(2, adminAccess=True)], 0, 0, 0),
    ],
)
def test_a_claim_with_no_survey_is_bounded_by_its_class(
    no_surveys, alternatives, least, most, gets
):
    core = Claiming(*device_nodes(1, 2), *device_nodes(1, 4, A100, first=2))
    core.add(claim("c", *alternatives), pod("p", **sharing("c")), run=False)
    core.state.settle(core.now)
    attempt = core.state.open_attempt(core.now)
    (waiting,) = attempt.context.demands[0].pods
    assert waiting.requests.get(CLAIMED_GPU, 0) == least * GPU_PARTS
    assert dict(waiting.shape.devices.most).get(CLAIMED_GPU, 0) == most * GPU_PARTS
    core.restart()
    assert (list(core.bound), core.used()) == (["p"], gets)


def test_a_selector_that_fails_is_found_without_a_survey(no_surveys):
    core = Claiming(*device_nodes(1, 1), *pinned("p"))
    assert core.cause("p").reason is Reason.INVALID
