"""A Queue's front, repair timeout and budget, and advice that is carried out as it is given."""

import json
import os
from pathlib import Path

import anyio
import pytest

from muster.kube.client import ApiError
from muster.sandbox.binaries import find_binary
from muster.sandbox.definitions import minimal_definition
from tests.support.asking import asked
from tests.support.command import in_this_process
from tests.support.gangs import Scheduler, priority_class
from tests.support.manifests import node, nodes, queue, queued_job
from tests.support.operators import IN_ORDER, job_set, role
from tests.support.owned import child_of, jobs_of
from tests.support.sharing import PROTECTED, foreign, members, work
from tests.support.teams import serve_queues
from tests.support.waiting import eventually, eventually_passes

QUEUE = "muster.dev/v1/Queue"
TAINT = {"key": "team", "value": "vision", "effect": "NoSchedule"}
STAGED = job_set("j", role("a", 1), role("b", 1), **IN_ORDER)
RACK = {"required-topology": "rack"}


@pytest.fixture(scope="module")
def scheduler(plane):
    config = plane.workspace.directory / "levers.yaml"
    config.write_text("repairTimeout: 100ms")
    scheduler = Scheduler(plane, ["muster"], "--gangs-from-owners", "--config", config)
    yield scheduler
    scheduler.kill()


@pytest.fixture
async def served(cluster):
    await serve_queues(cluster)
    manifest = minimal_definition(STAGED["apiVersion"], STAGED["kind"], namespaced=True)
    if not await cluster.get(manifest["kind"], manifest["metadata"]["name"]):
        await cluster.create(manifest)
    await cluster.path(f"{STAGED['apiVersion']}/{STAGED['kind']}")


@pytest.fixture
async def live(served, gangs):
    return gangs


@pytest.fixture
def cli(cluster, monkeypatch, capsys):
    async def run(*args, stdin=""):
        # The shared scheduler is in `default`. Other tests' may have left records elsewhere.
        which = () if args[0] == "get" else ("--scheduler-namespace", "default")
        command = (*args, *which, "--kubeconfig", cluster.kubeconfig)
        return await anyio.to_thread.run_sync(in_this_process, monkeypatch, capsys, command, stdin)

    return run


async def status(cluster, name, check):
    async def read():
        found = (await cluster.get(QUEUE, name)).get("status", {})
        assert found
        assert check(found), found
        return found

    return await eventually_passes(read)


async def run_in_shell(cluster, command):
    kubectl = Path(find_binary("kubectl")).parent
    env = {"PATH": f"{kubectl}:{os.environ['PATH']}", "KUBECONFIG": str(cluster.kubeconfig)}
    home = cluster.plane.workspace.directory / cluster.namespace
    await anyio.run_process(command, env=env | {"HOME": str(home)})


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"front": {"name": "g"}}, "spec.front.namespace: Required"),
        ({"front": {"namespace": "a", "name": "job/g"}}, "must be a name alone"),
        ({"front": {"namespace": "a", "name": "g", "createdBefore": "noon"}}, "date-time"),
        ({"repairTimeout": "0s"}, "must be a duration above zero"),
        ({"repairTimeout": "1d"}, "must be a duration above zero"),
        ({"budget": {"gpuHours": -1, "period": "Day"}}, "spec.budget.gpuHours"),
        ({"budget": {"gpuHours": 1, "period": "Year"}}, "supported values"),
    ],
)
async def test_the_api_server_refuses_a_bad_lever(cluster, served, spec, words):
    with pytest.raises(ApiError, match=words):
        await cluster.create(queue("a", **spec))


@pytest.mark.parametrize("team", ["a", "default"])
async def test_the_command_that_explain_prints_starts_it(cluster, live, cli, team):
    await cluster.create_all([queue("a"), priority_class("high", 10)])
    await live.add_nodes(nodes(1, 2))
    await cluster.create(work("runs", team, priorityClassName="high"))
    await live.bound("runs", 1)
    await cluster.create_all(members("big", team, 2, priorityClassName="high"))
    await live.waiting("big", "Unschedulable", "set aside")
    await cluster.create(work("p", team))
    await live.waiting("p", "Unschedulable")
    text = (await cli("explain", "p")).stdout
    assert f"move it to the front of the Queue {team}." in text
    await run_in_shell(cluster, text.splitlines()[-1])
    await live.bound("p", 1)
    shown = await status(cluster, team, lambda found: "spec.front" in str(found.get("warnings")))
    table = await cli("get", "queues")
    assert (f"{cluster.namespace}/p" in table.stdout, shown["waiting"]) == (True, 1)
    assert "nothing of that name waits" in table.stderr


async def test_a_suspended_job_at_the_front_is_resumed_first(cluster, live, cli):
    await live.add_nodes(nodes(1, 8))
    await cluster.create_all([queue("a", limit=1), work("runs", "a")])
    await live.bound("runs", 1)
    await cluster.create_all([queued_job("j1", "a"), queued_job("j2", "a")])
    await status(cluster, "a", lambda found: found["waiting"] == 2)
    await run_in_shell(cluster, (await asked(cli, "explain", "job/j2"))["toFront"]["command"])
    assert (await asked(cli, "explain", "job/j2"))["place"]["position"] == 1
    await live.caught_up()
    await live.remove("runs")

    async def resumed():
        jobs = await cluster.list("Job")
        return [each["metadata"]["name"] for each in jobs if not each["spec"]["suspend"]]

    assert await eventually(resumed) == ["j2"]


def patch_for(change):
    """What a user would change in each member."""
    values, notes = change["values"], {}
    match change["action"]:
        case "RaisePriority":
            return {"spec": {"priorityClassName": change["objects"][0]}}
        case "DropNodeSelector":
            return {"spec": {"nodeSelector": None}}
        case "Tolerate":
            return {"spec": {"tolerations": [values]}}
        case "RemoveGates":
            return {"spec": {"schedulingGates": None}}
        case "LowerQuorum":
            notes = {"min-member": values["minMember"]}
        case "AllowBorrowing":
            notes = {"preemptible": None}
        case "PreferTopology":
            notes = {"required-topology": None, "preferred-topology": "rack"}
    return {"metadata": {"annotations": {f"muster.dev/{k}": v for k, v in notes.items()}}}


@pytest.mark.parametrize(
    ("action", "others", "options"),
    [
        ("RaisePriority", [priority_class("high", 10), work("low", "a", nodeName="n1")], {}),
        ("DropNodeSelector", [], {"nodeSelector": {"pool": "b"}}),
        ("Tolerate", [foreign("f", "n1"), node("n2", gpus=1, taints=[TAINT])], {}),
        ("RemoveGates", [], {"schedulingGates": [{"name": "wait"}]}),
        ("LowerQuorum", [foreign("f", "n1")], {}),
        ("AllowBorrowing", [queue("b", guarantee=1)], {"settings": PROTECTED}),
        ("PreferTopology", [], {"settings": RACK}),
    ],
)
async def test_advice_can_be_followed(cluster, live, cli, action, others, options):
    await live.add_nodes(nodes(1, 2))
    gang = members("g", "a", 2, **options)
    await cluster.create_all([queue("a"), *others, *gang])
    found = [each["changes"] for each in (await asked(cli, "explain", "g"))["suggestions"]]
    [change] = next(each for each in found if each[0]["action"] == action)
    assert change["resubmit"] == change["text"].startswith("Resubmit it")
    patch = patch_for(change)
    for each in gang:
        name = each["metadata"]["name"]
        if change["resubmit"]:
            with pytest.raises(ApiError, match="Forbidden"):
                await cluster.patch("Pod", name, patch)
            await cluster.force_delete("Pod", name)
            continue
        if action == "Tolerate":
            given = (await cluster.get("Pod", name))["spec"].get("tolerations", [])
            patch = {"spec": {"tolerations": [*given, change["values"]]}}
        await cluster.patch("Pod", name, patch)
    if change["resubmit"]:
        await cluster.create_all(each | {"spec": each["spec"] | patch["spec"]} for each in gang)
    if action == "RaisePriority":
        await live.waiting("g", "WaitingForVictims")
        await live.remove("low")
    await live.bound("g", 1 if action == "LowerQuorum" else 2)


async def test_a_drain_releases_survivors_but_a_restart_no_healthy_gang(cluster, live, scheduler):
    await live.add_nodes(nodes(4, 1))
    await cluster.create_all([queue("org", repairTimeout="never"), queue("a", parent="org")])
    await cluster.create_all([*members("g", "a", 2), *members("whole", "a", 2)])
    places, _ = await live.bound("g", 2), await live.bound("whole", 2)
    await cluster.patch("Node", places["g-1"], {"spec": {"unschedulable": True}})
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "g-1"}}
    await cluster.call("POST", await cluster.path("Pod", "g-1/eviction"), eviction)
    await live.remove("g-1")
    await live.caught_up()
    await live.bound("g", 1)
    await cluster.patch(QUEUE, "org", {"spec": {"repairTimeout": "1ms"}})
    assert "the default repair-timeout of the Queue org" in await live.released("g-0")
    scheduler.kill()
    await scheduler.start(cluster)
    await live.caught_up()
    assert len(await live.places("whole")) == 2


async def test_the_clusters_timeout_frees_a_first_stage_whose_next_has_no_room(cluster, live):
    async def begin(stage):
        job, member = jobs_of(made, stage)
        job["spec"]["template"]["spec"]["restartPolicy"] = "Never"
        member["metadata"] |= child_of(await cluster.create(job))
        await cluster.create(member)

    await live.add_nodes(nodes(1, 2))
    made = await cluster.create(STAGED)
    await begin("a")
    await live.bound("j-a", 1)
    await cluster.create(foreign("f", "n1"))
    await begin("b")
    assert "the cluster's default repair-timeout" in await live.released("j-a-0-0")


async def test_a_spent_budget_outlasts_a_restart(cluster, live, scheduler, cli):
    await live.add_nodes(nodes(1, 8))
    budget = {"gpuHours": 0.002, "period": "Month"}
    teams = [queue("spender", guarantee=8, budget=budget), queue("b", guarantee=8)]
    await cluster.create_all([*teams, work("old", "spender", 6)])
    shown = await status(cluster, "spender", lambda found: "spentAt" in found.get("budget", {}))
    assert (shown["budget"]["left"], shown["budget"]["spent"] >= 0.002) == (0, True)

    async def the_second_is_over():
        await cluster.create(work("new", "spender"))
        await live.bound("new", 1)
        [bound] = (await cluster.get("Pod", "new"))["status"]["conditions"]
        if not (is_over := bound["lastTransitionTime"] >= shown["budget"]["spentAt"]):
            await live.remove("new")
        return is_over

    await eventually(the_second_is_over)
    await status(cluster, "spender", lambda found: found["borrowed"] == {"nvidia.com/gpu": "1"})
    for name in ("old", "new"):
        notes = (await asked(cli, "explain", name))["notes"]
        assert any("borrowed quota" in each for each in notes) == (name == "new")
    scheduler.kill()
    await scheduler.start(cluster)
    await cluster.create(work("p", "spender", settings=PROTECTED))
    await live.waiting("p", "WaitingForQuota", f"until {shown['budget']['periodEnd']}")
    assert "0 of 0.002h/month" in (await cli("get", "queues")).stdout

    await cluster.create(work("owner", "b", 2))
    await live.waiting("owner", "WaitingForVictims")
    await live.bound("new", 0)
    await live.remove("new")
    await live.bound("owner", 1)
    await live.remove("owner")
    assert len(await live.places("old")) == 1

    answer = await asked(cli, "explain", "p")
    assert answer["expectedStart"]["at"] == shown["budget"]["periodEnd"]
    [[change], *_] = (each["changes"] for each in answer["suggestions"])
    raised = {"gpuHours": json.loads(change["values"]["gpuHours"])}
    await cluster.patch(QUEUE, "spender", {"spec": {"budget": raised}})
    await live.bound("p", 1)
    await status(cluster, "spender", lambda found: found["budget"]["left"] > 0)

    # With the status no longer saying so, only the stored usage shows that this would be spent.
    async def what_if_it_were_lowered():
        manifests = teams[0], work("more", "spender", settings=PROTECTED)
        stdin = "\n---\n".join(map(json.dumps, manifests))
        [fate] = (await asked(cli, "simulate", "--from-cluster", "-f", "-", stdin=stdin))["pods"]
        assert fate["boundAtSeconds"] != 0

    await eventually_passes(what_if_it_were_lowered)
