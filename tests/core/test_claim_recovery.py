"""No crash, failed write or abandoned plan strands a device, or gives one to two claims."""

import pytest

from muster.model.causes import Reason
from muster.state import effects
from muster_plugins.devices.entries import FINALIZER
from tests.support import operators, owned
from tests.support.claims import (
    A100,
    NVIDIA,
    Claiming,
    allocated,
    cards,
    claim,
    device_nodes,
    from_template,
    having,
    resource_slice,
    sharing,
)
from tests.support.manifests import gang, node, pod, queue

ONE = from_template("one")


def planned(*manifests):
    """A gang of three whose plan has been committed. Nothing has been sent for it."""
    core = Claiming(*device_nodes(3, 1), queue("team"), *manifests)
    core.answers = False
    core.add(*gang("g", [0] * 3, settings={"queue": "team"}, **ONE))
    return core


def crash_after(core, writes):
    """Each claim takes two writes, and each pod one more."""
    while writes:
        effect = core.unanswered.pop(0)
        size = 2 if isinstance(effect, effects.RunStep) else 1
        if writes < size:
            core.write(core.framework.steps.patches(effect.step)[:1])
            break
        core.answer(effect)
        writes -= size
    core.answers = True


AFTERMATHS = {
    "cordoned": lambda core: core.patch("Node", "n3", {"spec": {"unschedulable": True}}, run=False),
    "over its limit": lambda core: core.patch(
        "Queue", "team", {"spec": {"limit": {"nvidia.com/gpu": "2"}}}, run=False
    ),
    "lost a member": lambda core: core.delete("Pod", "g-2", run=False),
}


@pytest.mark.parametrize("writes", range(10))
def test_a_new_leader_finishes_what_a_crash_left(writes):
    core = planned()
    crash_after(core, writes)
    before = core.devices
    core.restart()
    assert len(core.bound) == len(core.devices) == 3
    assert before.items() <= core.devices.items()
    assert (len(core.claim_writes), core.used("team")) == (6, 3)


@pytest.mark.parametrize("aftermath", AFTERMATHS)
@pytest.mark.parametrize("writes", range(1, 9))
def test_a_gang_that_cannot_start_after_a_crash_keeps_no_device(writes, aftermath):
    core = planned()
    crash_after(core, writes)
    AFTERMATHS[aftermath](core)
    core.restart()
    assert len(core.bound) < 3
    assert set(core.devices) == {f"{name}-one" for name in core.bound}


def test_the_claims_of_a_gang_from_an_owner_are_released_too():
    job_set = operators.job_set("s", operators.role("w", 2, pod("", **ONE)), metadata={"uid": "s"})
    core = Claiming(*device_nodes(2, 1), job_set, gangs_from_owners=True)
    core.answers = False
    core.add(*owned.jobs_of(job_set))
    crash_after(core, 4)
    core.delete("Node", "n2", run=False)
    assert core.devices
    core.restart()
    assert (core.bound, core.devices) == ({}, {})


def test_a_pod_whose_node_has_gone_is_placed_afresh():
    core = planned(*device_nodes(1, 1, first=4))
    crash_after(core, 6)
    core.delete("Node", "n1", run=False)
    core.restart()
    assert sorted(core.bound.values()) == ["n2", "n3", "n4"]


@pytest.mark.parametrize("fails", ["write", "bind"])
def test_a_failure_frees_the_devices_of_the_pods_that_stay_unbound(fails):
    core = Claiming(*device_nodes(3, 1))
    core.unwritable, core.unbindable = (
        ({"g-2-one"}, set()) if fails == "write" else (set(), {"g-2"})
    )
    core.add(*gang("g", [0] * 3, **ONE))
    assert set(core.devices) == {f"{name}-one" for name in core.bound}
    assert len(core.bound) == (0 if fails == "write" else 2)
    core.unwritable = core.unbindable = set()
    core.wait(40)
    assert len(core.bound) == 3


def test_a_release_that_fails_is_sent_again():
    core = planned()
    crash_after(core, 2)
    AFTERMATHS["lost a member"](core)
    core.unwritable = set(core.devices)
    core.restart()
    assert core.devices
    core.unwritable = set()
    core.wait(10)
    assert not core.devices


@pytest.mark.parametrize("lands", [True, False])
def test_a_device_waits_for_the_write_of_an_abandoned_plan(lands):
    core = Claiming(*device_nodes(1, 2))
    core.answers = False
    core.add(*gang("g", [0, 0], **ONE))
    in_flight = core.framework.steps.patches(core.unanswered[0].step)
    core.answers = True
    core.delete("Pod", "g-1")
    core.add(pod("p", **from_template("two")))
    assert (core.bound, core.cause("p").reason) == ({}, Reason.WAITING_FOR_DEVICES)
    if lands:
        assert core.write(in_flight) is None
        core.run()
    core.wait(5 if lands else 35)
    assert (list(core.bound), list(core.devices)) == (["p"], ["p-two"])


@pytest.mark.parametrize(
    ("patch", "device"),
    [
        ({"spec": {"selectors": [{"cel": {"expression": having("productName", A100)}}]}}, "gpu-1"),
        ({"metadata": {"labels": {"edited": "yes"}}}, "gpu-0"),
    ],
)
def test_a_plan_that_waits_for_victims_ends_when_its_class_changes(patch, device):
    mixed = resource_slice("n1", [*cards(1), *cards(1, A100, first=1)])
    core = Claiming(node("n1", gpus=0), mixed, pod("low", **from_template("two")))
    core.lingers = True
    core.add(pod("high", priority=9, **ONE))
    core.patch("DeviceClass", NVIDIA, patch)
    core.delete("Pod", "low")
    assert bool(core.bound) == (device == "gpu-0")
    core.wait(60)
    assert (core.bound, core.devices) == ({"high": "n1"}, {"high-one": [f"n1/{device}"]})


def test_a_device_that_another_scheduler_takes_first_is_not_written():
    core = Claiming(*device_nodes(2, 1), pod("low", **ONE), pod("other", **ONE))
    core.lingers = True
    core.add(pod("high", priority=9, **ONE))
    (victim,) = core.released
    name = core.bound[victim]
    core.delete("Pod", victim, run=False)
    core.delete("ResourceClaim", f"{victim}-one", run=False)
    core.add(allocated(claim("theirs"), name, "gpu-0"))
    assert "high-one" not in core.devices
    core.lingers = False
    core.wait(60)
    assert core.bound["high"] != name


@pytest.mark.parametrize("finalizers", [[FINALIZER], []])
def test_only_a_schedulers_allocation_is_cleared_for_a_pod_that_cannot_reach_it(finalizers):
    earlier = allocated(claim("c", finalizers=finalizers), "n1", "gpu-0")
    pinned = pod("p", nodeSelector={"kubernetes.io/hostname": "n2"}, **sharing("c"))
    core = Claiming(*device_nodes(2, 1), earlier, pinned)
    assert core.devices == {"c": ["n2/gpu-0" if finalizers else "n1/gpu-0"]}
    assert bool(core.bound) == bool(finalizers)


def test_an_old_leaders_bind_that_lands_after_the_release_is_taken_back():
    core = Claiming(*device_nodes(1, 1))
    core.answers = False
    core.add(pod("p", **ONE))
    core.answer(core.unanswered.pop())
    late = core.unanswered.pop()
    core.answers = True
    core.patch("Node", "n1", {"spec": {"unschedulable": True}}, run=False)
    core.restart()
    assert not core.devices
    bound = {"metadata": {"annotations": late.annotations}, "spec": {"nodeName": "n1"}}
    core.patch("Pod", "p", bound)
    assert core.released == ["p"]


def test_a_write_that_always_fails_is_remembered_once_and_delays_others_briefly():
    core = Claiming(*device_nodes(1, 1))
    core.unwritable.add("p-one")
    core.add(pod("p", **ONE))
    core.wait(120)
    assert len(core.state._caches.catalog.amender._writes._unseen["default/p-one"]) == 1
    core.add(pod("q", **ONE))
    assert "an earlier write" in core.cause("q").message
    core.wait(31)
    assert list(core.bound) == ["q"]
