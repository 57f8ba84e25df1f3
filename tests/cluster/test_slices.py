"""GPU slices on a real API server, with the real service."""

import json

from tests.support.gangs import Gangs, condition_of
from tests.support.manifests import gang, pod, slice_of, sliced_node
from tests.support.waiting import eventually, eventually_passes


def sliced(name, gb, **options):
    return pod(name, requests=slice_of(gb), **options)


def advertising(gb, cards=1):
    """A node of 16 gb cards that offers a size already, so that it needs no agent."""
    return sliced_node("n", cards, resources=slice_of(gb, str(cards * (16 // gb))))


async def annotations_of(gangs, prefix, key):
    pods = await gangs.pods(prefix)
    return [each["metadata"].get("annotations", {}).get(key) for each in pods.values()]


async def cards_of(gangs, prefix):
    return await annotations_of(gangs, prefix, "muster.dev/gpu")


async def test_a_new_leader_knows_which_card_the_last_one_gave_away(cluster, scheduler):
    scheduler.kill()  # The one that the other tests share would compete with these replicas.
    gangs = Gangs(cluster)
    cluster.start_kubelet()
    await cluster.create(sliced_node("n", 2))
    leader = await cluster.start_muster()
    await cluster.start_muster()
    await cluster.create(pod("first", 1))
    await gangs.bound("first", 1)
    leader.kill()
    # Spares the test the wait for the dead leader's Lease to run out.
    await cluster.patch("Lease", "muster", {"spec": {"holderIdentity": ""}})

    await cluster.create_all([pod("late-0", 1), pod("late-1", 1)])
    await gangs.bound("late-0", 1)
    await gangs.waiting("late-1", "Unschedulable", "Insufficient nvidia.com/gpu")
    assert await cards_of(gangs, "first") + await cards_of(gangs, "late") == ["0", "1", None]


async def test_a_gang_shares_a_card_in_one_cycle(cluster, gangs):
    cluster.start_kubelet()
    await gangs.add_nodes([sliced_node("n")])
    await cluster.create_all(gang("g", [0, 0], requests=slice_of(4)))
    await gangs.bound("g", 2)
    assert await cards_of(gangs, "g") == ["0", "0"]
    assert len(set(await annotations_of(gangs, "g", "muster.dev/trace-id"))) == 1
    assert (await cluster.get("Node", "n"))["status"]["allocatable"]["nvidia.com/gpu-4gb"] == "4"


async def test_reserved_memory_is_not_sold(cluster, gangs):
    cluster.start_kubelet()
    card = {"uuid": "GPU-a", "index": 0, "model": "T4", "memoryMiB": 16384, "reservedMiB": 450}
    node = sliced_node("n")
    inventory = json.dumps({"v": 1, "cards": [card]})
    node["metadata"]["annotations"] = {"muster.dev/gpu-inventory": inventory}
    await gangs.add_nodes([node])
    await cluster.create_all([sliced("a", 8), sliced("b", 8)])
    await gangs.bound("a", 1)
    await gangs.waiting("b", "Unschedulable", "Insufficient nvidia.com/gpu-8gb")
    assert await cards_of(gangs, "a") == ["GPU-a"]


async def test_whole_cards_are_the_ones_without_slices(cluster, gangs):
    cluster.start_kubelet()
    await gangs.add_nodes([sliced_node("n", 4)])
    await cluster.create(sliced("small", 1))
    await gangs.bound("small", 1)
    await cluster.create(pod("whole", 3))
    await gangs.bound("whole", 1)
    [shared], [whole] = await cards_of(gangs, "small"), await cards_of(gangs, "whole")
    assert sorted([shared, *whole.split(",")]) == ["0", "1", "2", "3"]


async def test_a_slice_waits_while_another_schedulers_pod_holds_the_card(cluster, gangs):
    await gangs.add_nodes([advertising(4)])
    await cluster.create_all([pod("theirs", 1, scheduler="other", nodeName="n"), sliced("p", 4)])
    await gangs.waiting("p", "Unschedulable", "another scheduler's pod")
    await cluster.set_phase("theirs", "Succeeded")
    assert await gangs.bound("p", 1) == {"p": "n"}


async def test_a_size_is_added_on_demand_and_nothing_is_bound_before_that(cluster, gangs):
    await gangs.add_nodes([advertising(4)])
    known = gang("g", [0], quorum=2, requests=slice_of(4))
    await cluster.create_all([*known, *gang("g", [0], quorum=2, first=1, requests=slice_of(7))])

    async def asked_for():
        return (await cluster.get("Node", "n"))["metadata"].get("annotations")

    assert list(await eventually(asked_for)) == ["slices.muster.dev/7gb"]
    await gangs.caught_up()
    await gangs.waiting("g", "WaitingForNode", "node n to advertise nvidia.com/gpu-7gb")
    cluster.start_kubelet()
    await gangs.bound("g", 2)


async def test_binds_for_different_cards_take_turns(cluster, gangs):
    await gangs.add_nodes([advertising(10, cards=3)])
    await cluster.create_all(gang("g", [0, 0, 0], requests=slice_of(10)))
    for count in (1, 2, 3):
        places = await gangs.bound("g", count)
        await gangs.caught_up()
        assert await gangs.places("g") == places
        for name in places:
            await cluster.set_phase(name, "Running")
    assert sorted(await cards_of(gangs, "g")) == ["0", "1", "2"]


async def test_a_bad_request_is_named_on_its_pod_and_stops_no_other(cluster, gangs):
    await gangs.add_nodes([advertising(4)])
    await cluster.create_all([sliced("zero", 0), sliced("huge", 17), sliced("fine", 4)])
    await gangs.waiting("zero", "InvalidSpec", "'nvidia.com/gpu-0gb' is not a slice")
    await gangs.waiting("huge", "Unschedulable", "no card as large as 17gb")
    assert await gangs.bound("fine", 1) == {"fine": "n"}


async def test_broken_labels_are_named_on_the_node_until_they_are_mended(cluster, gangs):
    cluster.start_kubelet()
    cause = "the label nvidia.com/gpu.memory has the unusable value 'lots'"
    await gangs.add_nodes([sliced_node("n", labels={"nvidia.com/gpu.memory": "lots"})])
    await cluster.create_all([sliced("p", 4), pod("cpu-only")])
    await gangs.waiting("p", "Unschedulable", cause)
    await gangs.bound("cpu-only", 1)

    async def described():
        shown = (await cluster.kubectl("describe", "node", "n")).stdout
        assert f"Muster places no GPU pods here: {cause}" in shown

    await eventually_passes(described)
    await cluster.patch("Node", "n", {"metadata": {"labels": {"nvidia.com/gpu.memory": "16000"}}})
    await gangs.bound("p", 1)
    assert condition_of(await cluster.get("Pod", "p"), "PodScheduled")["status"] == "True"
