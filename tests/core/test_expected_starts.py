"""The leader's expected starts, against what then happens on the virtual clock."""

import math
from functools import partial

import pytest

from muster.model.wire import timestamp
from muster.runtime.pending_lists import describe
from muster.simulator.cluster_copy import ClusterCopy
from muster.simulator.forecast import expected_starts
from muster.simulator.rehearsal import Rehearsal
from tests.support.jobs import Admitting, group
from tests.support.manifests import gang, node, nodes, pod, queue, queued_job, slice_of, sliced_node
from tests.support.operators import job_set, role
from tests.support.sharing import foreign

RUNTIME = "muster.dev/max-runtime"


def keys(minutes, team=None):
    return ({RUNTIME: f"{minutes}m"} if minutes else {}) | (
        {"muster.dev/queue": team} if team else {}
    )


def lasting(name, minutes, gpus=1, team=None, **spec):
    return pod(name, gpus, annotations=keys(minutes, team), **spec)


def out(name, *minutes):
    window = "/".join(timestamp(Admitting().now + 60 * each) for each in minutes)
    manifest = node(name, gpus=1)
    manifest["metadata"]["annotations"] = {"muster.dev/maintenance": window}
    return manifest


def cluster_with(manifests, **options):
    core = Admitting(scheduler_names=("muster", "volcano"), **options)
    for each in manifests:
        core.add(*(each if isinstance(each, list) else [each]))
        start_resumed(core)
    return core


def start_resumed(core):
    while core.resumed:
        core.start(core.resumed.pop())


def expected(core):
    """In minutes from now, by name."""
    state = core.state
    names = tuple(state.views.scheduler_names)
    copy = ClusterCopy(state.objects(), state.framework.config, names, core.now)
    starts = expected_starts(copy, lambda: True)
    assert state.views.has_known_ends() or not starts
    entries = [describe(state.views, each, starts) for each in state.views.in_order()]
    return {e.name: e.expected_start and round((e.expected_start - core.now) / 60) for e in entries}


def happened(core, names):
    """Every pod ends just when it has declared."""
    began, starts = core.now, dict.fromkeys(names)
    for _ in range(150):
        core.wait(60)
        pods = list(core.state.views.pods.values())
        over = [each for each in pods if each.node and (each.ends or math.inf) <= core.now]
        for each in over:
            core.delete("Pod", str(each).removeprefix("default/"), run=False)
            if each.job_key:
                done = {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
                core.patch("Job", each.job_key.removeprefix("default/"), done, run=False)
        core.run()
        start_resumed(core)
        for name in {each.rpartition("/")[2].partition("-")[0] for each in core.bound} & {*names}:
            starts[name] = starts[name] or round((core.now - began) / 60)
    return starts


A100 = {"nodeSelector": {"model": "a100"}}
ELSEWHERE = {"metadata": {"namespace": "other"}}
CASES = {
    "one after another": (
        [*nodes(1, 1), lasting("old", 30), lasting("a", 20), lasting("b", 10), lasting("c", None)],
        {"a": 30, "b": 50, "c": 60},
    ),
    "behind work with no declared end": (
        [*nodes(1, 1), lasting("old", 30), lasting("a", None), lasting("b", 10)],
        {"a": 30, "b": None},
    ),
    "no end is declared": ([*nodes(1, 1), foreign("old", "n1"), lasting("a", 5)], {"a": None}),
    "too large for the cluster": (
        [*nodes(1, 1), lasting("old", 30), lasting("big", 5, 2), lasting("a", 5)],
        {"big": None, "a": 30},
    ),
    "a gang waits for the last end, and the gap is backfilled": (
        [
            *nodes(2, 1),
            *(lasting(f"old{minutes}", minutes) for minutes in (10, 60)),
            gang("g", [1, 1], annotations=keys(20)),
            lasting("long", 90),
            lasting("short", 15),
        ],
        {"g": 60, "long": 80, "short": 10},
    ),
    "only some nodes pass the filters": (
        [
            node("n1", gpus=1, labels={"model": "a100"}),
            node("n2", gpus=1),
            lasting("old", 45, **A100),
            lasting("older", 5),
            lasting("picky", 5, **A100),
        ],
        {"picky": 45},
    ),
    "a limit holds back Jobs and pods on idle nodes": (
        [
            *nodes(1, 8),
            queue("team", limit=1),
            lasting("old", 30, team="team"),
            queued_job("j", "team", lasting("", 20)),
            lasting("p", 10, team="team"),
            queued_job("k", "team", lasting("", 20)),
        ],
        {"j": 30, "p": 50, "k": 60},
    ),
    "namespaces take turns": (
        [*nodes(1, 1), lasting("old", 30), lasting("a", 10), lasting("b", 10, **ELSEWHERE)],
        {"a": 40, "b": 30},
    ),
    "a maintenance window bars what would overrun into it": (
        [out("n1", 40, 90), lasting("old", 30), lasting("long", 20), lasting("short", 5)],
        {"long": 90, "short": 30},
    ),
    "only a maintenance window ends": ([out("n1", -5, 45), lasting("a", None)], {"a": 45}),
    "the front of a queue": (
        [
            *nodes(1, 1),
            queue("team", front={"namespace": "default", "name": "b"}),
            *(lasting(name, 10, team="team") for name in ("old", "a", "b")),
        ],
        {"a": 20, "b": 10},
    ),
    "slices": (
        [
            sliced_node("n1"),
            *(lasting(f"old{n}", n, 0, requests=slice_of(8)) for n in (10, 25)),
            lasting("whole", 5, 0, requests=slice_of(16)),
        ],
        {"whole": 25},
    ),
}


@pytest.mark.parametrize(("manifests", "minutes"), CASES.values(), ids=CASES)
def test_work_starts_when_it_was_expected_to(manifests, minutes):
    core = cluster_with(manifests)
    assert expected(core) == minutes
    assert happened(core, minutes) == minutes


def test_nothing_is_expected_of_a_pod_that_has_overrun_its_end():
    core = cluster_with([*nodes(1, 1), lasting("old", 30), lasting("a", 5)])
    core.wait(31 * 60)
    assert expected(core) == {"a": None}


def test_an_admitted_jobs_pods_keep_its_place_on_the_copy():
    core = Admitting(*nodes(1, 1), queue("team"), lasting("old", 30, team="team"))
    core.add(queued_job("j", "team", lasting("", 20)))
    core.add(lasting("p", 10, team="team"))
    start_resumed(core)
    assert list(expected(core).items()) == [("j-0", 30), ("p", 50)]


def test_time_can_run_out_between_two_starts_of_one_moment():
    core = cluster_with([*nodes(1, 8), lasting("old", 30, 8), *(lasting(n, 5) for n in "abcdefgh")])
    copy = ClusterCopy(core.state.objects(), core.state.framework.config, ("muster",), core.now)
    found = set()
    for steps in range(0, 60, 4):
        left = iter([True] * steps)
        found.add(len(expected_starts(copy, partial(next, left, False))))
    assert found > {0, 8}


def test_a_jobs_later_waves_are_counted():
    waves = queued_job("waves", "team", lasting("", 10), completions=3)
    core = cluster_with([*nodes(1, 8), queue("team", limit=1), waves, queued_job("j", "team")])
    assert expected(core) == {"j": 30}


def test_a_suspended_owner_takes_the_room_of_its_templates():
    owner = job_set("set", role("w", 2), labels={"muster.dev/queue": "team"}, suspend=True)
    owner["metadata"]["annotations"] = keys(20)
    work = [lasting("old", 30, 2, "team"), owner, lasting("p", 5, team="team")]
    core = cluster_with([*nodes(1, 8), queue("team", limit=2), *work], gangs_from_owners=True)
    assert expected(core) == {"set": 30, "p": 50}


def test_nothing_is_known_beyond_the_admission_of_a_pod_group_with_no_pods():
    work = [
        lasting("old", 30, team="team"),
        group("v", 1, queue="team"),
        lasting("p", 5, team="team"),
    ]
    assert expected(cluster_with([*nodes(1, 8), queue("team", limit=1), *work])) == {
        "v": 30,
        "p": None,
    }


def test_the_copy_makes_no_pods_for_a_vast_job_and_foresees_nothing_beyond_it():
    member = pod("", 1, annotations={"muster.dev/pod-group": "vast", "muster.dev/min-member": "1"})
    work = [lasting("old", 30, team="team"), lasting("a", 5, team="team")]
    work += [queued_job("vast", "team", member, pods=15_000), lasting("b", 5, team="team")]
    core = cluster_with([*nodes(1, 8), queue("team", limit=1), *work])
    assert expected(core) == {"a": 30, "vast": None, "b": None}


def test_a_budgets_renewal_is_not_passed_over_on_the_way_to_a_later_end():
    team = queue("a", guarantee=1, budget={"gpuHours": 0, "period": "Day"})
    core = cluster_with([*nodes(3, 1), team, lasting("runs", 6000), lasting("stays", None)])
    core.add(*gang("retried", [1, 1]))
    core.add(pod("p", 1, annotations={"muster.dev/queue": "a", "muster.dev/preemptible": "false"}))
    budget = {"spent": 1, "left": 0, "spentAt": timestamp(core.now)}
    budget |= {"periodStart": "2023-11-14T00:00:00Z", "periodEnd": "2023-11-15T00:00:00Z"}
    core.patch("Queue", "a", {"spec": {"budget": {"gpuHours": 1}}, "status": {"budget": budget}})
    assert expected(core)["p"] == 107


def test_a_window_that_is_years_away_takes_a_rehearsal_few_cycles():
    years = 3 * 365 * 1440
    core = cluster_with([out("n1", years, years + 60), *nodes(2, 1)[1:], lasting("runs", None)])
    core.add(*gang("g", [1, 1]))
    copy = ClusterCopy(core.state.objects(), core.framework.config, ("muster",), core.now)
    rehearsal = Rehearsal(copy, timed=True)
    assert not rehearsal.play_until(lambda: False)
    assert rehearsal.cycles < 150


def test_a_reservation_is_reviewed_less_often_far_ahead_and_still_keeps_its_nodes():
    running = [lasting("a", 600, nodeName="n1"), lasting("b", 1440, nodeName="n2")]
    core = cluster_with([*nodes(2, 1), *running])
    core.add(*gang("g", [1, 1]))
    core.add(lasting("later", None))
    copy = ClusterCopy(core.state.objects(), core.framework.config, ("muster",), core.now)
    rehearsal, pods = Rehearsal(copy, timed=True), {pod.name: pod for pod in copy.pods}
    assert rehearsal.play_until(lambda: rehearsal.fate(pods["g-0"]).node)
    assert (round(rehearsal.elapsed / 60), rehearsal.fate(pods["later"]).node) == (1440, None)
    assert rehearsal.cycles < 55
