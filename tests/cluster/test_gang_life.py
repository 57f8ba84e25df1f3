"""What happens to a gang after it is placed: failed binds, lost members, restarts and edits."""

import pytest

from tests.support.gangs import Gangs, condition_of, kind_of, priority_class
from tests.support.manifests import gang, member_of, node, nodes, owned_by, pod, pod_group
from tests.support.proxy import answer, hang
from tests.support.waiting import eventually, eventually_passes

DIALECT = "scheduler-plugins"
MEMBER = member_of(DIALECT, "g")
OWNED = owned_by("StatefulSet", "g")
# The name of a service behind the proxy, whose pods the shared one leaves alone.
PROXIED = "proxied"


def binding_of(name):
    return lambda call: call.path.endswith(f"/pods/{name}/binding")


async def start_proxied(cluster, proxy):
    args = ("--no-leader-elect", "--scheduler-name", PROXIED)
    return await cluster.start_muster(*args, kubeconfig=proxy.kubeconfig)


async def cordon(cluster, name, cordoned=True):
    await cluster.patch("Node", name, {"spec": {"unschedulable": cordoned}})


async def run_pair(cluster, gangs, **options):
    """Fill two one-GPU nodes with g-0 and g-1, and return their places."""
    await gangs.add_nodes(nodes(2, 1))
    await cluster.create_all(gang("g", [1, 1], metadata=OWNED, **options))
    places = await gangs.bound("g", 2)
    await gangs.set_phases("g", "Running")
    return places


def replacement(**options):
    return gang("g", [1], quorum=2, first=2, metadata=OWNED, **options)[0]


async def test_the_binding_carries_what_a_restart_needs(cluster, gangs):
    await run_pair(cluster, gangs)

    first, second = await gangs.record("g-0"), await gangs.record("g-1")
    assert first.keys() == {"v", "plan", "epoch", "at", "run", "quorum", "peers", "preemptible"}
    assert (first["v"], first["quorum"], first["run"]) == (1, 2, second["plan"])
    annotations = (await cluster.get("Pod", "g-0"))["metadata"]["annotations"]
    assert annotations["muster.dev/trace-id"] == first["plan"]
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"


async def test_a_failing_bind_is_shown_and_then_the_bound_member_is_released(cluster, proxy):
    gangs, members = Gangs(cluster, PROXIED), gang("g", [1, 1], scheduler=PROXIED)
    await cluster.create_all(nodes(2, 1))
    await start_proxied(cluster, proxy)
    refusals = proxy.inject(answer(500, "the webhook says no"), when=binding_of("g-1"))
    await cluster.create_all(members)

    await gangs.waiting("g-1", "SchedulerError", "1 of 2 members bound")
    await gangs.waiting("g-1", "SchedulerError", "the webhook says no")
    await eventually(lambda: refusals.hits > 1)
    assert list(await gangs.places("g")) == ["g-0"]

    impatient = {"metadata": {"annotations": {"muster.dev/wait-time": "1s"}}}
    for name in ("g-0", "g-1"):
        await cluster.patch("Pod", name, impatient)
    assert "within its wait time" in await gangs.released("g-0")

    refusals.lift()
    await cluster.force_delete("Pod", "g-0")
    await cluster.create(members[0])
    await gangs.bound("g", 2)


async def test_a_half_bound_gang_is_finished_before_all_else_even_after_a_crash(cluster, proxy):
    gangs = Gangs(cluster, PROXIED)
    await cluster.create_all(nodes(2, 1))
    # A rival that preempts would evict the gang the moment that it is whole.
    await cluster.create(priority_class("urgent", 1000) | {"preemptionPolicy": "Never"})
    service = await start_proxied(cluster, proxy)
    lost = proxy.inject(hang, when=binding_of("g-1"), times=1)
    await cluster.create_all(gang("g", [1, 1], scheduler=PROXIED))
    await gangs.bound("g", 1)
    await eventually(lambda: lost.hits)

    service.kill()
    await cluster.create(pod("rival", 1, scheduler=PROXIED, priorityClassName="urgent"))
    proxy.inject(answer(500), when=binding_of("g-1"), times=1)
    await start_proxied(cluster, proxy)

    await gangs.bound("g", 2)
    await gangs.waiting("rival", "Unschedulable")


@pytest.mark.parametrize("lone_pod_first", [False, True])
async def test_a_replacement_gets_the_drained_node_back(cluster, gangs, lone_pod_first):
    places = await run_pair(cluster, gangs)
    await cordon(cluster, places["g-1"])
    await gangs.add_nodes([])
    await cluster.force_delete("Pod", "g-1")
    arrivals = [replacement(), pod("lone", 1)]
    await cluster.create_all(reversed(arrivals) if lone_pod_first else arrivals)
    await gangs.waiting("g-2", "Unschedulable")
    await gangs.waiting("lone", "Unschedulable")

    await cordon(cluster, places["g-1"], False)

    assert await gangs.bound("g-2", 1) == {"g-2": places["g-1"]}
    assert await gangs.places("lone") == {}


async def test_a_restart_never_costs_the_survivor_of_a_lost_node(cluster, gangs, scheduler):
    settings = {"wait-time": "100ms"}
    places = await run_pair(cluster, gangs, settings=settings)
    await cluster.force_delete("Node", places["g-1"])
    await gangs.add_nodes([])
    await cluster.force_delete("Pod", "g-1")
    # Under its old name, as a StatefulSet would make it.
    await cluster.create(gang("g", [1, 1], metadata=OWNED, settings=settings)[1])
    await gangs.waiting("g-1", "Unschedulable")

    scheduler.kill()
    await scheduler.start(cluster)

    # A gang that is released after a longer time shows that the wait time has passed.
    await cluster.create_all(gang("clock", [0, 0], settings={"repair-timeout": "300ms"}))
    await gangs.bound("clock", 2)
    await cluster.force_delete("Pod", "clock-1")
    await gangs.released("clock-0")
    assert await gangs.places("g") == {"g-0": places["g-0"]}


@pytest.mark.parametrize("restart", [False, True])
async def test_a_replacement_binds_alone_beside_a_success(cluster, gangs, scheduler, restart):
    await run_pair(cluster, gangs)
    await cluster.set_phase("g-0", "Succeeded")
    await cluster.set_phase("g-1", "Failed")
    if restart:
        scheduler.kill()
    await cluster.create(replacement())
    await scheduler.start(cluster)

    await gangs.bound("g-2", 1)


async def test_a_second_attempt_needs_the_whole_quorum(cluster, gangs):
    await run_pair(cluster, gangs)
    await gangs.set_phases("g", "Failed")
    first, second = gang("g", [1, 1], first=2, metadata=OWNED)
    await cluster.create(first)
    await gangs.waiting("g-2", "WaitingForMembers", "1 of the 2")

    await cluster.create(second)
    await gangs.bound("g", 4)


async def test_an_early_success_is_not_damage(cluster, gangs):
    places = await run_pair(cluster, gangs, settings={"repair-timeout": "1ms"})
    await cluster.set_phase("g-0", "Succeeded")
    await cluster.create(pod("lone", 1))

    assert await gangs.bound("lone", 1) == {"lone": places["g-0"]}
    await gangs.caught_up()
    assert await gangs.places("g") == places


async def test_a1_repair_timeout_releases_the_survivors(cluster, gangs):
    places = await run_pair(cluster, gangs, settings={"repair-timeout": "200ms"})
    await cluster.set_phase("g-1", "Failed")

    message = await gangs.released("g-0")
    assert "had 1 of 2 members" in message
    assert "repair-timeout" in message
    await eventually(lambda: cluster.list("Event", fieldSelector="reason=GangReleased"))

    selector = {"kubernetes.io/hostname": places["g-0"]}
    await cluster.create(pod("next", 1, nodeSelector=selector))
    await gangs.waiting("next", "Unschedulable")
    await cluster.force_delete("Pod", "g-0")
    await gangs.bound("next", 1)


async def test_a1_a_repair_in_time_stops_the_clock(cluster, gangs):
    settings = {"repair-timeout": "1s"}
    await run_pair(cluster, gangs, settings=settings)
    await cluster.create_all(gang("clock", [0, 0], settings=settings))
    await cluster.create(replacement(settings=settings))
    await gangs.bound("clock", 2)

    await cluster.force_delete("Pod", "g-1")
    await cluster.force_delete("Pod", "clock-1")

    await gangs.released("clock-0")
    assert list(await gangs.places("g")) == ["g-0", "g-2"]


async def test_the_replacement_of_a_rejected_pod_avoids_that_node(cluster, gangs):
    await gangs.add_nodes(nodes(3, 1))
    await cluster.create_all(gang("g", [1, 1], metadata=OWNED))
    places = await gangs.bound("g", 2)
    rejection = {"status": {"phase": "Failed", "reason": "UnexpectedAdmissionError"}}
    await cluster.patch("Pod", "g-1", rejection, subresource="status")
    await cluster.create(replacement())

    assert (await gangs.bound("g-2", 1))["g-2"] not in places.values()


@pytest.mark.parametrize("pod_first", [False, True])
async def test_reused_names_are_new_objects(cluster, gangs, pod_first):
    await gangs.add_nodes(nodes(1, 1))
    await cluster.create_all([pod_group(DIALECT, "g", 1), pod("g-0", 1, **MEMBER)])
    await gangs.bound("g", 1)

    await cluster.force_delete(kind_of(DIALECT), "g")
    await cluster.force_delete("Pod", "g-0")
    if pod_first:
        await cluster.create(pod("g-0", 1, **MEMBER))
        await gangs.waiting("g", "WaitingForPodGroup", "does not exist")
    group = await cluster.create(pod_group(DIALECT, "g", 1))
    if not pod_first:
        await cluster.create(pod("g-0", 1, **MEMBER))

    assert (await gangs.record("g-0"))["run"] == group["metadata"]["uid"]


async def test_successes_of_an_earlier_pod_group_do_not_count(cluster, gangs):
    await gangs.add_nodes(nodes(2, 1))
    await cluster.create_all([pod_group(DIALECT, "g", 2), *(pod(n, 1, **MEMBER) for n in "ab")])
    await gangs.bound("a", 1)
    await cluster.set_phase("a", "Succeeded")
    await gangs.bound("b", 1)
    await cluster.force_delete("Pod", "b")
    await cluster.force_delete(kind_of(DIALECT), "g")
    await cluster.create(pod_group(DIALECT, "g", 2))
    await gangs.status(DIALECT, "g", phase="Pending")

    await cluster.create(pod("c", 1, **MEMBER))
    await gangs.waiting("c", "WaitingForMembers", "1 of the 2")


async def test_a_raised_quorum_applies_to_new_members(cluster, gangs):
    await gangs.add_nodes(nodes(1, 3))
    await cluster.create_all([pod_group(DIALECT, "g", 2), *(pod(n, 1, **MEMBER) for n in "ab")])
    await gangs.status(DIALECT, "g", phase="Scheduling")
    await cluster.patch(kind_of(DIALECT), "g", {"spec": {"minMember": 4}})
    await gangs.status(DIALECT, "g", phase="Pending")

    await cluster.create_all([pod("new-0", 1, **MEMBER), pod("new-1", 1, **MEMBER)])
    await gangs.waiting("new", "Unschedulable")

    await cluster.patch(kind_of(DIALECT), "g", {"spec": {"minMember": 3}})
    await gangs.bound("new", 1)


def spark_group(name, **options):
    return pod_group("volcano", name, 1, minResources={"cpu": "2"}, **options)


def spark_pod(group, role, cpu=1):
    return pod(f"{group}-{role}", requests={"cpu": cpu}, **member_of("volcano", group))


@pytest.mark.parametrize("restart", [False, True])
async def test_min_resources_holds_room_for_an_executor(cluster, gangs, scheduler, restart):
    await gangs.add_nodes([node("n1", cpu="2")])
    await cluster.create_all([spark_group("a"), spark_group("b"), spark_pod("a", "driver")])
    await gangs.bound("a", 1)
    if restart:
        scheduler.kill()
    await cluster.create_all([spark_pod("b", "driver"), pod("lone", requests={"cpu": 1})])
    await scheduler.start(cluster)
    await gangs.waiting("b", "Unschedulable")
    await gangs.waiting("lone", "Unschedulable")

    await cluster.create(spark_pod("a", "executor"))
    await gangs.bound("a", 2)

    await cluster.force_delete("Pod", "lone")
    await gangs.set_phases("a", "Succeeded")
    await gangs.bound("b", 1)


async def test_room_held_for_executors_that_never_come_is_given_back(cluster, gangs):
    await gangs.add_nodes([node("n1", cpu="2")])
    group = spark_group("a", annotations={"muster.dev/wait-time": "1s"})
    await cluster.create_all([group, spark_pod("a", "driver")])
    began = (await gangs.record("a-driver"))["at"]

    await cluster.create(pod("lone", requests={"cpu": 1}))
    assert (await gangs.record("lone"))["at"] > began


async def test_executors_larger_than_min_resources_bind_if_they_fit(cluster, gangs):
    await gangs.add_nodes([node("n1", cpu="5")])
    await cluster.create_all([spark_group("a"), spark_pod("a", "driver")])
    await gangs.bound("a", 1)

    await cluster.create_all([spark_pod("a", f"executor-{number}", cpu=2) for number in (1, 2)])
    await gangs.bound("a", 3)


async def test_a_batch_job_starts_as_a_gang_loses_a_pod_and_completes(cluster, gangs):
    cluster.start_controllers()
    cluster.start_kubelet()
    await gangs.add_nodes(nodes(2, 1))
    template = pod("", 1, restartPolicy="Never", **member_of("muster", "train"))
    spec = {
        "parallelism": 3,
        "completions": 3,
        "template": {part: template[part] for part in ("metadata", "spec")},
    }
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": spec}
    await cluster.create(job)
    await gangs.waiting("train", "Unschedulable")

    await cluster.create(node("n3", gpus=1))
    done, lost, survivor = await gangs.bound("train", 3)
    await job_shows(cluster, ready=3)

    await cluster.set_phase(done, "Succeeded")
    await cluster.delete("Pod", lost)
    [new] = (await gangs.bound("train", 3)).keys() - {done, survivor}
    await job_shows(cluster, ready=2, succeeded=1)

    for name in (new, survivor):
        await cluster.set_phase(name, "Succeeded")
    await job_shows(cluster, succeeded=3)
    await eventually(lambda: job_is_complete(cluster))


async def job_shows(cluster, **fields):
    async def check():
        assert fields.items() <= (await cluster.get("Job", "train"))["status"].items()

    await eventually_passes(check)


async def job_is_complete(cluster):
    return condition_of(await cluster.get("Job", "train"), "Complete").get("status") == "True"
