"""The rolling update of a protected Deployment that is at its guarantee."""

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import nodes, pod, queue
from tests.support.replicas import replica

PROTECTED = {"annotations": {"muster.dev/preemptible": "false"}}


def server(name, revision, gpus=1):
    return replica(name, gpus, revision=revision, labels={"muster.dev/queue": "q"}, **PROTECTED)


def at_guarantee(*names, gpus=8, **spec):
    old = [server(name, "1") for name in names]
    return Core(*nodes(1, gpus), queue("q", guarantee=len(names), **spec), *old)


def protected(core):
    pods = core.state.views.pods.values()
    return {each.name for each in pods if each.protected and not each.terminating}


@pytest.mark.parametrize("restarts", [False, True])
def test_the_update_finishes_and_never_has_more_protected_than_the_guarantee(restarts):
    core = at_guarantee("web-a", "web-b")
    core.add(server("other-0", "1"))
    expected = {"web-a", "web-b"}
    for old, new in (("web-a", "web-c"), ("web-b", "web-d")):
        core.add(server(new, "2"))
        core.restart() if restarts else None
        assert (new in core.bound, protected(core)) == (True, expected)
        core.terminate(old)
        core.restart() if restarts else None
        expected ^= {old, new}
        assert protected(core) == expected
        core.delete("Pod", old)
    assert set(core.bound) == {"web-c", "web-d"}
    core.add(server("web-e", "3"))
    assert "web-e" in core.bound


@pytest.mark.parametrize(
    "new",
    [server("web-b", "1"), server("webs-b", "2"), server("web-b", "2", gpus=2)],
    ids=["scaled up", "another Deployment", "larger pods"],
)
def test_other_protected_pods_still_cannot_borrow(new):
    core = at_guarantee("web-a")
    core.add(new)
    assert core.cause(new["metadata"]["name"]).reason is Reason.WAITING_FOR_QUOTA


def test_no_more_pods_surge_than_there_are_old_ones():
    core = at_guarantee("web-a", "web-b")
    core.add(*(server(f"web-{at}", "2") for at in range(5)))
    assert len(core.bound) == 4
    core.delete("Pod", "web-a", "web-b")
    assert set(core.bound) == protected(core) == {"web-0", "web-1"}


def test_the_surge_pod_stays_within_the_limit():
    core = at_guarantee("web-a", limit=1)
    core.add(server("web-b", "2"))
    assert "limit" in core.cause("web-b").message


@pytest.mark.parametrize("replaced", [False, True])
def test_the_surge_pod_can_be_reclaimed_until_it_has_replaced_one(replaced):
    core = at_guarantee("web-a", gpus=2)
    core.add(server("web-b", "2"), queue("owner", guarantee=2))
    if replaced:
        core.delete("Pod", "web-a")
    core.add(*(pod(f"p{at}", 1, labels={"muster.dev/queue": "owner"}) for at in range(2)))
    assert core.released == ([] if replaced else ["web-b"])


def test_each_deployment_gets_the_room_that_its_own_old_pod_leaves():
    core = at_guarantee("stuck-a", "web-a")
    core.add_in_turn(server("stuck-b", "2"), server("web-b", "2"))
    core.delete("Pod", "web-a")
    assert protected(core) == {"stuck-a", "web-b"}
    core.restart()
    assert protected(core) == {"stuck-a", "web-b"}


def test_a_surge_pod_is_not_held_up_by_a_like_pod_that_may_not_borrow():
    core = at_guarantee("web-a")
    core.add_in_turn(server("other-0", "1"), server("web-b", "2"), server("web-c", "2"))
    core.delete("Pod", "web-b")
    assert set(core.bound) == {"web-a", "web-c"}
