"""Pods that do not go: stuck terminating on a lost node, or protected from deletion."""

import pytest

from muster.model.causes import Reason
from muster.model.wire import timestamp
from muster.state import effects, events
from tests.support.core import Core
from tests.support.jobs import Admitting
from tests.support.manifests import gang, node, nodes, pod, queue, queued_job
from tests.support.workloads import UNREACHABLE, disruption_budget, in_queue

A, B = in_queue("a"), in_queue("b")
WEB = {"labels": {"app": "web"}}


def lose(core, *names, grace=30):
    """The pods' nodes stop answering, and the pods are deleted."""
    for name in names:
        core.patch("Node", core.bound[name], {"spec": {"taints": [UNREACHABLE]}})
        core.patch("Pod", name, {"metadata": {"deletionTimestamp": timestamp(core.now + grace)}})


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("grace", [0, 30, 3600])
def test_a_pod_counts_against_its_queue_until_half_a_minute_past_its_grace_period(grace, restarts):
    core = Core(*nodes(2, 1), queue("a", limit=1), pod("lost", 1, **A))
    lose(core, "lost", grace=grace)
    core.add(pod("new", 1, **A))
    core.wait(grace + 29)
    if restarts:
        core.restart()
    assert "new" not in core.bound
    core.wait(2)
    assert core.bound == {"lost": "n1", "new": "n2"}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "tree",
    [[queue("a", limit=2)], [queue("org", limit=2), queue("a", parent="org")]],
    ids=["own limit", "parent's limit"],
)
def test_a_gang_starts_again_beside_its_lost_pods(tree, restarts):
    core = Core(*nodes(2, 2), *tree, *gang("g", [1, 1], **A))
    lose(core, "g-0", "g-1")
    core.wait(600)
    if restarts:
        core.restart()
    core.add(*gang("g", [1, 1], first=2, **A))
    assert (core.bound.get("g-2"), core.bound.get("g-3")) == ("n2", "n2")


def test_a_suspended_job_is_resumed_beside_a_lost_pod():
    core = Admitting(*nodes(2, 1), queue("a", limit=1), pod("lost", 1, **A))
    core.add(queued_job("first", "a"), queued_job("second", "a"))
    lose(core, "lost")
    core.wait(59)
    assert core.resumed == []
    core.wait(2)
    assert core.resumed == ["first"]


def test_a_lost_pod_keeps_its_room_on_its_node():
    core = Core(*nodes(1, 1), queue("a", limit=1), pod("lost", 1, **A))
    core.terminate("lost")
    core.wait(600)
    core.add(pod("new", 1, **A))
    assert core.cause("new").reason is Reason.UNSCHEDULABLE
    core.delete("Pod", "lost")
    assert core.bound == {"new": "n1"}


@pytest.mark.parametrize("then", ["changes", "fails", "goes", "its node goes"])
def test_a_lost_pod_is_taken_off_its_queue_only_once(then):
    core = Core(*nodes(3, 1), queue("a", limit=1), pod("lost", 1, **A))
    lose(core, "lost")
    core.wait(600)
    core.add(pod("new", 1, **A), pod("extra", 1, **A))
    {
        "changes": lambda: core.patch("Pod", "lost", {"metadata": {"labels": {"seen": "yes"}}}),
        "fails": lambda: core.set_phase("Failed", "lost"),
        "goes": lambda: core.delete("Pod", "lost"),
        "its node goes": lambda: core.delete("Node", "n1"),
    }[then]()
    core.wait(600)
    assert core.bound.keys() - {"lost"} == {"new"}
    assert core.cause("extra").reason is Reason.WAITING_FOR_QUOTA


def test_a_lost_pod_does_not_use_up_its_queues_guarantee():
    core = Core(*nodes(2, 1), queue("a", guarantee=1), queue("b"), pod("lost", 1, **A))
    core.add(pod("borrower", 1, **B))
    lose(core, "lost")
    core.add(pod("new", 1, **A))
    core.wait(61)
    assert (core.released, core.bound.get("new")) == (["borrower"], "n2")


def test_a_lost_pod_does_not_make_a_borrower_of_its_queue():
    tree = queue("a", guarantee=1), queue("b", guarantee=1)
    core = Core(*nodes(2, 1), *tree, pod("lost", 1, **A), pod("running", 1, **A))
    lose(core, "lost")
    core.wait(600)
    core.add(pod("claimant", 1, **B))
    core.wait(600)
    assert core.released == []


def web_pods(allowed, lost=1, healthy=2):
    """A pod of one budget on each node. The budget's status has counted the lost ones."""
    names = [*(f"lost{n}" for n in range(lost)), *(f"web{n}" for n in range(healthy))]
    core = Core(*nodes(len(names), 1), *(pod(name, 1, **WEB) for name in names))
    core.add(disruption_budget(allowed + lost, app="web"))
    lose(core, *names[:lost])
    core.patch("PodDisruptionBudget", "budget", {"status": {"disruptionsAllowed": allowed}})
    return core


@pytest.mark.parametrize("then", ["time passes", "a restart"])
@pytest.mark.parametrize("lost", [1, 3])
def test_lost_pods_do_not_use_up_a_disruption_budget_twice(lost, then):
    core = web_pods(1, lost)
    core.wait(600) if then == "time passes" else core.restart()
    core.add(pod("high", 1, priority=9))
    assert ([name[:3] for name in core.released], "high" in core.bound) == (["web"], True)


def test_a_pod_that_waits_for_a_budget_goes_on_once_its_status_can_be_trusted():
    core = web_pods(1)
    core.add(pod("high", 1, priority=9))
    core.wait(31)
    assert (len(core.released), "high" in core.bound) == (1, True)


@pytest.mark.parametrize(("allowed", "victims"), [(0, 0), (1, 0), (2, 2)])
def test_lost_pods_add_nothing_to_a_disruption_budget(allowed, victims):
    core = web_pods(allowed)
    core.wait(600)
    core.add(*gang("high", [1, 1], priority=9))
    assert len(core.released) == victims


def test_a_fresh_victim_counts_against_a_budget_whose_status_lags():
    core = web_pods(1)
    core.wait(600)
    core.lingers = True
    core.add(pod("high", 1, priority=9))
    core.wait(5)
    core.add(pod("second", 1, priority=9))
    core.wait(5)
    assert len(core.released) == 1


def test_a_queue_reclaims_at_once_from_a_budget_with_a_lost_pod():
    core = web_pods(1)
    core.wait(600)
    core.add(queue("a", guarantee=1), pod("mine", 1, **A))
    assert (len(core.released), "mine" in core.bound) == (1, True)


class Protecting(Core):
    """The API server refuses to delete the pods in `protected`."""

    def __init__(self, protected, *manifests):
        self.protected = set(protected)
        super().__init__(*manifests)

    def _perform(self, effect):
        if isinstance(effect, effects.DeletePod):
            # As in the evictor, the dry runs of a gang's victims come before any of their deletes.
            gang = effect.evicted_gang
            mates = [e for e in self.emitted(effects.DeletePod) if gang and e.evicted_gang == gang]
            for each in (effect, *mates):
                if each.pod.name in self.protected and self.state.wants_deletion(each.pod):
                    self.state.apply(events.DeletionRefused(each.pod.uid), self.now)
            if not self.state.wants_deletion(effect.pod):
                return
        super()._perform(effect)


def by_price(count):
    """v0 is the cheapest victim."""
    return [pod(f"v{n}", 1, priority=n) for n in range(count)]


@pytest.mark.parametrize("claim", [{"priority": 9}, A], ids=["preempt", "reclaim"])
@pytest.mark.parametrize("count", [2, 5])
def test_victims_that_cannot_be_deleted_are_passed_over(count, claim):
    protected = [f"v{n}" for n in range(count - 1)]
    core = Protecting(protected, *nodes(count, 1), queue("a", guarantee=1), *by_price(count))
    core.add(pod("high", 1, **claim))
    core.wait(10 * count)
    assert sorted(core.bound) == ["high", *protected]


def test_another_victim_on_the_same_node_goes_instead():
    core = Protecting(["v0"], *nodes(1, 2), *by_price(2))
    core.add(pod("high", 1, priority=9))
    core.wait(10)
    assert sorted(core.bound) == ["high", "v0"]


def test_a_gang_keeps_the_room_that_it_has_cleared_and_evicts_one_more():
    core = Protecting(["v0"], *nodes(4, 1), *by_price(4))
    core.add(*gang("high", [1, 1], priority=9), pod("low", 1, priority=-1))
    core.wait(10)
    assert sorted(core.bound) == ["high-0", "high-1", "v0", "v3"]


def test_other_gangs_pass_over_the_victim_too():
    core = Protecting(["v0"], *nodes(3, 1), *by_price(3))
    for name in ("first", "second"):
        core.add(pod(name, 1, priority=9))
        core.wait(10)
    assert (sorted(core.bound), core.released.count("v0")) == (["first", "second", "v0"], 1)


@pytest.mark.parametrize("protected", ["v-0", "v-1"])
def test_a_gang_with_a_protected_member_is_passed_over_whole(protected):
    core = Protecting([protected], *nodes(2, 2), *gang("v", [1, 1]), pod("dear", 2, priority=1))
    dear = core.bound["dear"]
    core.add(pod("high", 2, priority=9))
    core.wait(10)
    assert core.bound.get("high") == dear
    assert sorted(core.bound) == ["high", "v-0", "v-1"]


def test_the_only_victim_is_tried_again_after_five_minutes():
    core = Protecting(["v0"], *nodes(1, 1), *by_price(1))
    core.add(pod("high", 1, priority=9))
    core.wait(10)
    assert core.cause("high").reason is Reason.UNSCHEDULABLE
    core.protected.clear()
    core.wait(289)
    assert core.released == ["v0"]
    core.wait(15)
    assert list(core.bound) == ["high"]


@pytest.mark.parametrize("room", ["a new node", "the victim ends"])
def test_a_gang_whose_victim_is_protected_takes_room_that_comes(room):
    core = Protecting(["v0"], *nodes(1, 1), *by_price(1))
    core.add(pod("high", 1, priority=9))
    core.wait(10)
    core.add(node("new", gpus=1)) if room == "a new node" else core.set_phase("Succeeded", "v0")
    assert "high" in core.bound


def test_a_protected_victim_still_counts_against_its_queue():
    victim = pod("v0", 1, **A)
    core = Protecting(["v0"], *nodes(1, 8), queue("a", limit=1), victim)
    core.add(pod("high", 1, priority=9, **A))
    core.wait(200)
    assert (list(core.bound), core.cause("high").reason) == (["v0"], Reason.WAITING_FOR_QUOTA)


@pytest.mark.parametrize("phase", ["damaged", "half-bound"])
def test_a_survivor_that_cannot_be_deleted_does_not_set_the_pace_of_retries(phase):
    keys = {"settings": {"repair-timeout": "30s", "wait-time": "30s"}}
    core = Protecting(["g-0"], *nodes(3, 1))
    core.unbindable = {"g-1", "g-2"} if phase == "half-bound" else set()
    core.add(*gang("g", [1, 1, 1], **keys))
    core.patch("Node", "n3", {"spec": {"unschedulable": True}})
    if phase == "damaged":
        core.delete("Pod", "g-1", "g-2")
        core.add(*gang("g", [1, 1], quorum=3, first=3, **keys))
    core.wait(200)
    assert (core.released, len(core.tried) < 20) == (["g-0"], True)
