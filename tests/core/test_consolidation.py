"""`consolidate`."""

from collections import Counter
from random import Random

import pytest
from msgspec import structs

from muster.framework import Framework, HoldKind
from muster.framework.config import Config
from muster.model.causes import Reason
from muster.model.errors import InputError
from muster.state.effects import DeletePod, SuspendJob
from muster.state.gangs.victims import Occupants
from tests.support.core import Core
from tests.support.cycles import attempt
from tests.support.manifests import (
    gang,
    node,
    nodes,
    owned_by,
    pod,
    queue,
    queued_job,
    slice_of,
    sliced_node,
)
from tests.support.replicas import Replacing, consolidating, of_deployment, replica
from tests.support.storage import HOST, bound_claim
from tests.support.workloads import disruption_budget, in_queue, member

GPU = "nvidia.com/gpu"


def halves(*others, config=None, **options):
    """Two nodes of 8 GPUs, with a service of 4 on each."""
    running = replica("a-0", 4, "n1", **options), replica("b-0", 4, "n2", **options)
    return Replacing(*nodes(2, 8), *others, *running, config=config)


def only_a_can_move(*a, others=(), config=None):
    return Replacing(*nodes(2, 8), *others, *a, pod("b", 4, nodeName="n2"), config=config)


def destinations(core):
    return sorted(each.node for each in core.state.views.holds() if each.kind is HoldKind.MOVE)


def test_one_pod_moves_to_a_held_place_and_the_large_one_starts():
    core = halves()
    core.add(pod("big", 8))
    [moved] = core.released
    [there] = destinations(core)
    assert core.bound["big"] != there
    [deletion] = core.emitted(DeletePod)
    assert deletion.reason == "Moved"
    assert deletion.message == "Muster moved it to make room for gang default/big."
    core.add(pod("rival", 4, priority=-1), replica("other-0", 4, priority=-1))
    assert "held for the replacement of a pod that was moved" in core.cause("rival").message
    [new] = core.replace()
    assert (core.bound[new], core.released, destinations(core)) == (there, [moved], [])
    assert {"rival", "other-0"}.isdisjoint(core.bound)


def test_nothing_is_moved_by_default():
    core = Core(*nodes(2, 8), replica("a-0", 4, "n1"), replica("b-0", 4, "n2"), pod("big", 8))
    assert core.released == []


def test_it_goes_before_reclaim_wherever_it_is_listed():
    config = {"actions": "allocate, reclaim, preempt, reserve, consolidate"}
    core = halves(queue("owner", guarantee=8), config=config)
    core.add(pod("big", 8, **in_queue("owner")))
    assert core.replace()[0] in core.bound
    assert "big" in core.bound


@pytest.mark.parametrize(
    "arguments", [{"maxMoves": 0}, {"holdTime": "0s"}, {"movePeriod": "soon"}, {"cap": 1}]
)
def test_a_bad_argument_is_refused(arguments):
    with pytest.raises(InputError, match="cannot start action consolidate"):
        Framework(Config.parse(consolidating(**arguments)))


def claiming(name):
    return [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]


AWAY_FROM_B = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"labelSelector": {"matchExpressions": []}, "topologyKey": HOST}
        ]
    }
}


@pytest.mark.parametrize(
    "a",
    [
        [pod("a", 4, nodeName="n1")],
        [pod("a", 4, nodeName="n1", metadata=owned_by("Workflow", "w"))],
        [replica("a-0", 4, "n1", annotations={"muster.dev/preemptible": "false"})],
        [replica("a-0", 4, "n1", scheduler="other")],
        [replica("a-0", 4, "n1"), disruption_budget(0, app="a")],
        [replica("a-0", 4, "n1", nodeSelector={HOST: "n1"})],
        [replica("a-0", 4, "n1", affinity=AWAY_FROM_B)],
        [replica("a-0", 4, "n1", volumes=claiming("disk")), *bound_claim("disk", on="n1")],
        [replica("a-0", 4, "n1", **in_queue("gone"))],
        [replica("a-0", 4, "n1", **in_queue("shrunk")), queue("shrunk", limit=3)],
    ],
    ids=[
        "no owner",
        "unknown owner",
        "protected",
        "foreign",
        "budget",
        "selector",
        "anti-affinity",
        "local volume",
        "missing queue",
        "above its limit",
    ],
)
def test_some_pods_are_never_moved(a):
    core = only_a_can_move(*a)
    core.add(pod("big", 8))
    core.wait(1000)
    assert core.released == []
    assert "No running work can be moved" in core.cause("big").message


def test_a_stateful_pod_follows_its_volume_and_keeps_its_name():
    owned = owned_by("StatefulSet", "db")
    db = pod("db-0", 4, nodeName="n1", metadata=owned, volumes=claiming("disk"))
    core = only_a_can_move(db, others=bound_claim("disk", access="ReadWriteOncePod"))
    core.add(pod("big", 8))
    core.add(pod("db-1", 4, metadata=owned))
    core.replace()
    assert core.bound == {"b": "n2", "big": "n1", "db-0": "n2"}


def test_a_budget_that_opens_lets_the_pod_move():
    core = only_a_can_move(replica("a-0", 4, "n1"), disruption_budget(0, app="a"))
    core.add(pod("big", 8))
    core.patch("PodDisruptionBudget", "budget", {"status": {"disruptionsAllowed": 1}})
    assert core.released == ["a-0"]


def test_young_work_moves_once_it_has_had_its_minimum_run_time():
    core = halves(config=consolidating(minRunTime="2m"))
    core.add(pod("big", 8))
    core.wait(119)
    assert core.released == []
    core.wait(1)
    assert "big" in core.bound


@pytest.mark.parametrize(
    "waiting", [gang("g", [8, 8]), [pod("polite", 8, preemptionPolicy="Never")]]
)
def test_nothing_moves_for_a_gang_that_would_not_start_or_never_evicts(waiting):
    core = halves()
    core.add(*waiting)
    assert core.released == []


def test_the_fewest_pods_move_and_then_the_smallest():
    small = [replica(f"s{at}-0", 1, "n1") for at in range(4)]
    core = Replacing(node("n1", gpus=12), *small, replica("large-0", 4, "n1"))
    core.add(node("n2", gpus=4), pod("big", 8))
    assert core.released == ["large-0"]

    core = Replacing(*nodes(3, 8), *(replica(f"w{n}-0", n, f"n{n}") for n in (3, 1, 2)))
    core.add(pod("big", 8))
    assert core.released == ["w1-0"]


def test_a_victim_with_no_destination_gives_way_to_a_dearer_one():
    pinned = [replica(f"p-{n}", 1, f"n{n}", nodeSelector={"pool": f"p{n}"}) for n in (1, 2, 3)]
    machines = [node(f"n{n}", gpus=8, labels={"pool": f"p{n}"}) for n in (1, 2, 3, 4)]
    core = Replacing(*machines, *pinned, replica("free-0", 4, "n4"), pod("big", 8))
    assert (core.released, core.bound["big"]) == (["free-0"], "n4")


def test_slices_move_together_to_free_a_card():
    core = Replacing(sliced_node("n1", 2, gb=40))
    core.add_in_turn(*(replica(f"s{at}-0", 0, requests=slice_of(20)) for at in range(4)))
    by_card = {core.cards(f"s{at}-0"): f"s{at}-0" for at in range(4)}
    core.add(pod("whole", 1))
    core.delete("Pod", *by_card.values())
    [new] = core.replace()
    assert len(core.bound) == 3
    assert core.cards(new) != core.cards("whole")


def racks(*sizes):
    """A node of each size, where the first two are in one rack and each other has its own."""
    return [
        node(f"n{n}", gpus=size, labels={"rack": f"r{max(n, 2)}"})
        for n, size in enumerate(sizes, start=1)
    ]


def service_gang(name, gpus, **settings):
    return gang(name, gpus, settings=settings, **of_deployment(name))


def test_a_gang_moves_whole_and_within_its_topology():
    core = Replacing(*racks(8, 2), *service_gang("g", [2, 2], **{"required-topology": "rack"}))
    core.add(*racks(8, 2, 2, 2)[2:], pod("b", 2, nodeName="n2"), pod("big", 8))
    assert core.released == []
    core.add(node("n5", gpus=2, labels={"rack": "r4"}))
    assert (sorted(core.released), destinations(core)) == (["g-0", "g-1"], ["n4", "n5"])
    assert sorted(core.bound[name] for name in core.replace()) == ["n4", "n5"]


def test_a_member_above_the_quorum_does_not_move_alone():
    core = Replacing(node("n1", gpus=12), *gang("g", [4, 4], quorum=1, **of_deployment("g")))
    core.add(node("n2", gpus=4), pod("big", 8))
    assert (sorted(core.released), destinations(core)) == (["g-0", "g-1"], ["n1", "n2"])


def test_a_gang_group_moves_whole():
    both = {"gang-group": '["default/x", "default/y"]'}
    core = Replacing(node("n1", gpus=4), *service_gang("x", [2], **both))
    core.add(node("n2", gpus=3), *service_gang("y", [3], **both))
    core.add(node("n3", gpus=2), pod("big", 4, nodeSelector={HOST: "n1"}))
    assert (sorted(core.released), destinations(core)) == (["x-0", "y-0"], ["n2", "n3"])


@pytest.mark.parametrize("members", [1, 2])
def test_a_queue_at_its_limit_is_moved_and_never_passes_it(members):
    a = gang("a", [4 // members] * members, **of_deployment("a", labels=in_queue("q")["labels"]))
    a = a if members > 1 else [replica("a-0", 4, **in_queue("q"))]
    core = Replacing(node("n1", gpus=8), queue("q", limit=4), *a)
    core.add(node("n2", gpus=4), pod("sibling", 1, **in_queue("q")))
    core.lingers = True
    core.add(pod("big", 8))
    new = core.replace()
    for name in core.released:
        assert set(new).isdisjoint(core.bound)
        assert core.state.views.accounts.used("q")[GPU] == 4_000_000
        core.delete("Pod", name)
    assert core.bound == {"big": "n1", **dict.fromkeys(new, "n2")}


def test_a_queue_at_its_limit_of_a_model_moves_only_to_nodes_that_it_can_afford():
    def machine(name, gpus, model):
        return node(name, gpus=gpus, labels={"nvidia.com/gpu.product": model})

    limits = queue("q", limit={f"{GPU}@H100": 4, f"{GPU}@A100": 0})
    core = Replacing(limits, machine("n1", 8, "H100"), replica("a-0", 4, **in_queue("q")))
    core.add(machine("n2", 4, "A100"), pod("big", 8))
    assert core.released == []
    core.add(machine("n3", 5, "H100"))
    [new] = core.replace()
    assert core.bound[new] == "n3"


def running_job(*others, pods=2, template=None, **spec):
    """A Job of 4 GPUs runs on n1, and n2 has room for it."""
    core = Replacing(node("n1", gpus=8), queue("q", limit=4), *others)
    core.add(queued_job("j", "q", template or member(4 // pods, "j"), pods, **spec))
    core.start("j")
    core.add(node("n2", gpus=4))
    return core


def test_a_job_at_its_limit_is_suspended_and_resumed_into_its_held_room():
    core = running_job()
    core.lingers = True
    core.add(queued_job("next", "q", metadata={"creationTimestamp": "2020-01-01T00:00:00Z"}))
    core.add(pod("big", 8), pod("rival", 2, priority=-1))
    assert [(each.job.key, each.moved) for each in core.emitted(SuspendJob)] == [
        ("default/j", True)
    ]
    core.delete("Pod", "j-0", "j-1")
    assert core.resumed == ["j", "j"]
    core.start("j", first=2)
    assert core.bound == {"big": "n1", "j-2": "n2", "j-3": "n2"}


IGNORES_EVICTIONS = {
    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
}


@pytest.mark.parametrize(
    ("options", "moves"),
    [
        ({"metadata": owned_by("JobSet", "s")}, False),
        ({"metadata": owned_by("JobSet", "s"), "podFailurePolicy": IGNORES_EVICTIONS}, True),
        ({"template": pod("", 2)}, False),
        ({"template": pod("", 2), "podFailurePolicy": IGNORES_EVICTIONS}, True),
    ],
    ids=["managed", "managed and tolerant", "no gang", "no gang and tolerant"],
)
def test_a_move_never_spends_a_jobs_failures(options, moves):
    core = running_job(**options)
    core.add(pod("big", 8))
    assert ("big" in core.bound, len(core.released)) == (moves, 2 * moves)


def test_a_replacement_starts_while_the_moved_pod_still_exits():
    core = halves()
    core.lingers = True
    core.add(pod("big", 8))
    assert core.replace()[0] in core.bound
    assert core.cause("big").reason is Reason.WAITING_FOR_VICTIMS


def test_a_replacement_whose_room_another_victim_must_leave_evicts_nobody():
    machines = [node(f"n{n}", gpus=gpus) for n, gpus in enumerate((8, 10, 4, 3), start=1)]
    running = replica("a-0", 3, "n1"), replica("b-0", 4, "n2")
    core = Replacing(*machines, *running, pod("low", 3, nodeName="n4", priority=-5))
    core.lingers = True
    first = gang("g", [8], quorum=2, nodeSelector={HOST: "n1"})
    core.add(*first, *gang("g", [7], quorum=2, first=1))
    assert destinations(core) == ["n2", "n3"]
    new = core.replace()
    core.delete("Pod", "a-0", "b-0")
    assert {*new, "g-0", "g-1", "low"} == set(core.bound)


def test_a_place_that_no_replacement_takes_is_freed_after_the_hold_time():
    core = halves(config=consolidating(holdTime="1m"))
    core.add(pod("big", 8))
    core.add(pod("rival", 4))
    core.wait(59)
    assert "rival" not in core.bound
    core.wait(1)
    assert "rival" in core.bound


def test_a_replacement_that_is_deleted_leaves_the_place_to_the_next():
    core = only_a_can_move(replica("a-0", 4, "n1", **in_queue("q")), others=[queue("q", limit=4)])
    core.lingers = True
    core.add(pod("big", 8), pod("rival", 4, priority=-1))
    core.delete("Pod", *core.replace())
    core.delete("Pod", "a-0")
    core.add(replica("a-2", 4, **in_queue("q")))
    assert core.bound == {"b": "n2", "big": "n1", "a-2": "n2"}


def test_the_place_is_freed_if_the_plan_is_given_up_before_the_move():
    core = halves()
    core.answers = False
    core.add(pod("big", 8))
    assert len(destinations(core)) == 1
    core.delete("Pod", "big")
    assert (core.released, destinations(core)) == ([], [])


@pytest.mark.parametrize(
    ("queues", "waits_in", "moves"),
    [
        ([queue("q", guarantee=4)], "default", False),
        ([queue("q", guarantee=4, movable=True)], "default", True),
        ([queue("q", guarantee=3)], "default", True),
        ([queue("q", guarantee=4)], "q", True),
        ([queue("p", guarantee=4), queue("q", parent="p")], "default", False),
        ([queue("p", guarantee=4), queue("q", parent="p"), queue("r", parent="p")], "r", True),
        ([queue("p", movable=True), queue("q", parent="p", guarantee=4)], "default", True),
    ],
)
def test_work_within_another_queues_guarantee_moves_only_if_it_opts_in(queues, waits_in, moves):
    core = only_a_can_move(replica("a-0", 4, "n1", **in_queue("q")), others=queues)
    core.add(pod("big", 8, **in_queue(waits_in)))
    assert core.released == ["a-0"] * moves


def test_no_more_is_moved_than_a_queue_borrows():
    a = [replica(f"a-{at}", 2, "n1", **in_queue("q")) for at in range(2)]
    core = only_a_can_move(*a, others=[queue("q", guarantee=2)])
    core.add(pod("big", 8))
    assert core.released == []
    core.add(pod("medium", 6, priority=1))
    assert len(core.released) == 1


def test_a_workload_is_moved_only_so_often():
    core = Replacing(*nodes(2, 8), config=consolidating(maxMoves=2, movePeriod="1h"))
    core.add(replica("a-0", 4))
    for at in range(3):
        [here] = (node for name, node in core.bound.items() if name.startswith("a-"))
        core.add(pod(f"big{at}", 8, nodeSelector={HOST: here}))
        core.replace()
        if at < 2:
            core.delete("Pod", f"big{at}")
    core.wait(3599)
    assert (len(core.released), "big2" in core.bound) == (2, False)
    core.wait(1)
    assert "big2" in core.bound


def test_work_that_was_moved_does_not_move_its_mover_in_turn():
    core = Replacing(node("n1", gpus=8), replica("a-0", 4), config=consolidating(holdTime="1m"))
    core.add(node("n2", gpus=4), replica("b-0", 6))
    core.delete("Node", "n2")
    core.add(node("n3", gpus=6, taints=[{"key": "b", "effect": "NoSchedule"}]))
    core.patch("Pod", "b-0", {"spec": {"tolerations": [{"key": "b", "operator": "Exists"}]}})
    [new] = core.replace()
    core.wait(3600)
    assert (core.released, new in core.bound) == (["a-0"], False)


def test_room_that_comes_free_in_pieces_wakes_the_gang():
    fillers = [pod(f"f{n}", 4, nodeName=f"n{n}") for n in (1, 2)]
    core = halves(*fillers, config={"actions": "allocate, consolidate"})
    core.add(pod("big", 8))
    core.delete("Pod", "f1")
    assert core.released == []
    core.delete("Pod", "f2")
    assert "big" in core.bound


def test_a_full_cluster_is_not_searched_and_a_large_failed_search_is_paced(monkeypatch):
    searches, victims = [], Occupants.victims
    monkeypatch.setattr(Occupants, "victims", lambda *a: searches.append(1) or victims(*a))
    running = [pod(f"p{at}", 1, nodeName=f"n{at % 40 + 1}") for at in range(320)]
    core = Replacing(*nodes(40, 8), *running, config={"actions": "allocate, consolidate"})
    core.add(pod("big", 8))
    for at in range(7):
        core.delete("Pod", f"p{at}")
    assert not searches
    for at in range(7, 30):
        core.delete("Pod", f"p{at}")
    assert len(searches) == 1
    core.wait(2)
    assert len(searches) == 2


def churn(seed):
    """Services come and go, and each round of moves is played out. Returns how many pods moved."""
    chance = Random(seed)
    queues = queue("q", limit=12), queue("r", guarantee=4, movable=True)
    core = Replacing(*nodes(4, 8), *queues, config={"actions": "allocate, consolidate, reserve"})
    core.lingers, pods = True, core.state.views.pods
    for at in range(8):
        running = in_queue(chance.choice(["r", "default"]))
        core.add(replica(f"s{at}-0", chance.choice([1, 1, 2, 4]), f"n{at % 4 + 1}", **running))
    for at in range(12):
        name, size = f"w{at}", chance.choice([1, 2, 4, 6, 8])
        owned = of_deployment(name, **in_queue(chance.choice(["q", "r", "default"])))
        if at % 3 == 2:
            ended = chance.choice(sorted(each.deployment for each in pods.values()))
            core.delete("Pod", *[each.name for each in pods.values() if each.deployment == ended])
        else:
            core.add(*chance.choice([gang(name, [size] * 2, **owned), [pod(name, size, **owned)]]))
        while old := [each["metadata"]["name"] for each in core.lost]:
            nominees = [each.name for each in pods.values() if each.nominated and not each.node]
            new = core.replace()
            core.delete("Pod", *old)
            assert nominees
            assert {*new, *nominees} <= set(core.bound), seed
        used = Counter()
        for each in (each for each in pods.values() if each.node):
            used.update(dict.fromkeys((each.node, each.queue), each.requests[GPU]))
        assert max(used[f"n{n}"] for n in range(1, 5)) <= 8, seed
        assert used["q"] <= 12, seed
        assert core.missed_wake_ups() == [], seed
    return len(core.released)


def test_in_random_clusters_every_move_starts_a_gang_and_ends_with_a_running_pod():
    assert sum(map(churn, range(20))) >= 10


def test_the_cap_on_a_reclaims_grace_period_holds_for_a_move():
    config = consolidating()
    config["configurations"].append({"name": "reclaim", "arguments": {"maxGracePeriod": "60s"}})
    core = halves(config=config, terminationGracePeriodSeconds=86_400)
    core.add(pod("big", 8))
    assert [each.grace_seconds for each in core.emitted(DeletePod)] == [60]


def test_a_cycle_inside_another_leaves_the_outer_gangs_pod_affinity_as_it_was():
    term = {"labelSelector": {"matchLabels": {"app": "a"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    core = Replacing(*nodes(2, 4), replica("a-1", 1, "n1"))
    context = attempt(core, pod("shy", 1, affinity=apart))
    with core.framework.cycle(context):
        with core.framework.inner_cycle(structs.replace(context, demands=())):
            pass
        evaluator = core.framework.judge(context.demands[0].lead)
        assert evaluator.feasible(context.snapshot).tolist() == [False, True]
