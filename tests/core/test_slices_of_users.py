"""Cards whose MPS daemon serves one user id at a time."""

import pytest

from tests.core.test_slices import inventory, slice_gang, sliced, with_agent
from tests.support.core import Core
from tests.support.manifests import pod, slice_of
from tests.support.sharing import SHARED_CARDS

SINGLE = {"multiUser": False}


def as_user(uid):
    return {"securityContext": {"runAsUser": uid}}


def container(name="main", gb=2, **fields):
    limits = {resource: str(count) for resource, count in slice_of(gb).items()} if gb else {}
    return {"name": name, "image": "main", "resources": {"limits": limits}} | fields


def running(*containers, **spec):
    return {"containers": list(containers)} | spec


PLAIN = running(container())
USER_1 = PLAIN | as_user(1)
IN_TURN = USER_1 | {"initContainers": [container("init", **as_user(0))]}
PAIRS = {
    "one runAsUser": (USER_1, running(container(image="other"), **as_user(1)), True),
    "two runAsUsers": (USER_1, PLAIN | as_user(2), False),
    "the container's wins": (USER_1, running(container(**as_user(1)), **as_user(2)), True),
    "root is a user": (USER_1, running(container(**as_user(0)), **as_user(1)), False),
    "a sidecar with no slice": (
        USER_1,
        running(container(), container("logs", 0, **as_user(2)), **as_user(1)),
        True,
    ),
    "one image": (PLAIN, PLAIN, True),
    "two images": (PLAIN, running(container(image="other")), False),
    "an image's user is unknown": (PLAIN, PLAIN | as_user(0), False),
    "user namespaces": (USER_1 | {"hostUsers": False}, USER_1 | {"hostUsers": False}, False),
    "another user's init container": (USER_1, IN_TURN, False),
    "beside such an init container": (IN_TURN, USER_1, False),
}


@pytest.mark.parametrize(("first", "second", "shared"), PAIRS.values(), ids=PAIRS)
def test_only_pods_of_one_user_share_a_single_user_card(first, second, shared):
    core = Core(with_agent(SINGLE))
    core.add_in_turn(pod("first", **first), pod("second", **second))
    assert list(core.bound) == ["first", "second"][: 1 + shared]

    core = Core(with_agent({}), pod("first", **first), pod("second", **second))
    assert len(core.bound) == 2


@pytest.mark.parametrize("config", [None, SHARED_CARDS])
def test_another_user_is_told_why_and_starts_when_the_card_is_free(config):
    core = Core(with_agent(SINGLE), sliced("a", 2, **as_user(1)), config=config)
    core.restart()
    core.add(sliced("b", 2, **as_user(2)))
    assert "single-user MPS serves another runAsUser" in core.cause("b").message
    core.set_phase("Succeeded", "a")
    assert core.cards("b") == "GPU-0"


def test_a_newer_driver_opens_the_card():
    core = Core(with_agent(SINGLE), sliced("a", 2, **as_user(1)), sliced("b", 2, **as_user(2)))
    assert len(core.bound) == 1
    core.patch("Node", "n", {"metadata": {"annotations": inventory({})}})
    assert len(core.bound) == 2


@pytest.mark.parametrize(
    "spec",
    [
        running(container(), container("other", **as_user(2))),
        PLAIN | {"initContainers": [container("side", restartPolicy="Always", **as_user(2))]},
    ],
)
def test_a_pod_that_would_wait_for_itself_needs_a_multi_user_card(spec):
    core = Core(with_agent(SINGLE), pod("p", **spec, **as_user(1)))
    assert "slice containers differ in runAsUser" in core.cause("p").message
    core.patch("Node", "n", {"metadata": {"annotations": inventory(SINGLE, {})}})
    assert core.cards("p") == "GPU-1"


def test_a_gangs_users_are_kept_apart_or_none_starts():
    members = slice_gang("g", [8, 8, 4, 4])
    for at, member in enumerate(members):
        member["spec"] |= as_user(at % 2)
    core = Core(with_agent(SINGLE, SINGLE), *members)
    assert core.cards("g-0") == core.cards("g-2") != core.cards("g-1") == core.cards("g-3")
    assert not Core(with_agent(SINGLE | {"memoryMiB": 80000}), *members).bound


def test_preemption_clears_the_card_of_the_other_user_and_spares_its_own():
    core = Core(with_agent(SINGLE), *(sliced(f"low-{at}", 2, **as_user(1)) for at in range(2)))
    core.add(sliced("same", 2, priority=10, **as_user(1)))
    assert len(core.bound) == 3
    core.add(sliced("other", 2, priority=5, **as_user(2)))
    assert set(core.bound) == {"low-0", "low-1", "same"}
    core.set_phase("Succeeded", "same")
    assert sorted(core.released) == ["low-0", "low-1"]
    assert list(core.bound) == ["same", "other"]
