"""What `muster simulate` makes of sound manifests."""

import json
import time

import pytest
import yaml

from muster.framework import Cause, Plugin, Reason, register_plugin_builder
from muster.model.wire import timestamp
from tests.support import claims
from tests.support.command import EXAMPLES
from tests.support.manifests import gang, member_of, node, nodes, pod, pod_group, queue, queued_job


def at(time):
    return {"creationTimestamp": time if "T" in time else f"2030-01-31T{time}:00Z"}


def lasting(runtime):
    return {"muster.dev/simulated-runtime": runtime}


def starts(fates):
    return {name: fate["boundAtSeconds"] for name, fate in fates.items()}


def job(name, template, **spec):
    template = {"metadata": template["metadata"], "spec": template["spec"]}
    spec = {"template": template, **spec}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def priority_class(name, value, **fields):
    header = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return {**header, "metadata": {"name": name}, "value": value, **fields}


def test_the_manual_shows_the_table_that_its_example_gives(muster):
    result = muster("simulate", "-f", EXAMPLES / "simulate")
    assert "4 of 4 pods bound" in result.stdout
    assert result.stdout in (EXAMPLES.parent / "simulate.md").read_text()


def test_json_has_every_key_for_every_pod(muster):
    manifests = json.dumps([node("n1", gpus=1), pod("a", gpus=1), pod("b", gpus=1)])
    result = muster("simulate", "-f", "-", "-o", "json", stdin=manifests.encode())
    common = {"namespace": "default", "gpu": None, "devices": []}
    reason = "Unschedulable: 0/1 nodes are available: 1 Insufficient nvidia.com/gpu."
    assert json.loads(result.stdout) == {
        "pods": [
            {**common, "name": "a", "node": "n1", "boundAtSeconds": 0, "reason": None},
            {**common, "name": "b", "node": None, "boundAtSeconds": None, "reason": reason},
        ],
        "summary": {"nodes": 1, "pods": 2, "bound": 1, "pending": 1, "seconds": 0}
        | {"lostGpuHours": 0, "cutShort": False},
    }


@pytest.mark.parametrize("day", ["2030-01-31", "1970-01-01"])
def test_pods_arrive_when_they_were_created_and_end_after_their_run_time(simulate, day):
    manifests = [
        *nodes(2, gpus=1),
        pod("first", gpus=1, metadata=at(f"{day}T00:00:00Z"), annotations=lasting("10m")),
        *gang("g", [1, 1], metadata=at(f"{day}T00:01:00Z")),
        pod("late", metadata=at(f"{day}T02:00:00+01:00")),
        pod("undated"),
    ]
    expected = {"first": 0, "g-0": 600, "g-1": 600, "late": 3600, "undated": 0}
    assert starts(simulate(manifests)) == expected


@pytest.mark.parametrize(("group_time", "pod_time"), [(at("09:00"), {}), ({}, at("09:00"))])
def test_a_pod_group_and_its_pod_meet_if_only_one_has_a_time(simulate, group_time, pod_time):
    group = pod_group("godel", "g", 1, metadata=group_time, scheduleTimeoutSeconds=60)
    member = pod("p", metadata=pod_time, **member_of("godel", "g"))
    assert starts(simulate([node("n1"), group, member])) == {"p": 0}


def test_a_pod_that_has_a_node_is_not_displaced_by_an_older_one(simulate):
    running = pod("running", gpus=1, metadata=at("10:00"), nodeName="n1", scheduler="other")
    fates = simulate([node("n1", gpus=1), pod("older", gpus=1, metadata=at("09:00")), running])
    assert (fates["running"]["node"], fates["older"]["node"]) == ("n1", None)


def test_a_renamed_copy_of_a_pod_is_a_pod_of_its_own(simulate):
    copies = [pod(name, metadata={"uid": "4f2c"}) for name in ("original", "copy")]
    assert starts(simulate([node("n1"), *copies])) == {"original": 0, "copy": 0}


def test_a_job_gives_its_first_pods_and_the_size_of_their_gang(simulate):
    template = pod("", gpus=1, **member_of("muster", "train"))
    train = job("train", template, parallelism=5, completions=3)
    paused = job("paused", pod(""), suspend=True)
    fates = simulate([*nodes(3, gpus=1), train, paused])
    assert starts(fates) == {"train-0": 0, "train-1": 0, "train-2": 0}
    assert set(starts(simulate([*nodes(2, gpus=1), train])).values()) == {None}


def test_queued_jobs_are_resumed_in_turn_or_say_why_not(simulate):
    template = pod("", 1, annotations=lasting("10m"))
    jobs = [queued_job(name, "team", template, 2) for name in "ab"]
    jobs += [queued_job("huge", "team", template, 3), queued_job("lost", "gone")]
    fates = simulate([*nodes(1, gpus=8), queue("team", limit=2), *jobs])
    assert [starts(fates)[name] for name in ("a-0", "a-1", "b-0", "b-1")] == [0, 0, 600, 600]
    assert fates["huge-0"]["reason"].startswith("WaitingForQuota: Its Job is suspended. Queue team")
    assert "'gone' does not exist" in fates["lost-0"]["reason"]


def test_priority_classes_decide_the_order(simulate):
    classes = {
        "low": {"priorityClassName": "low"},
        "usual": {},
        "top": {"priorityClassName": "top"},
    }
    manifests = [
        node("n1", gpus=1),
        *(pod(name, 1, annotations=lasting("1s"), **spec) for name, spec in classes.items()),
        priority_class("low", 1),
        priority_class("usual", 5, globalDefault=True),
        priority_class("top", 9),
    ]
    assert starts(simulate(manifests)) == {"top": 0, "usual": 1, "low": 2}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scheduler": "mustre"}, "OtherScheduler: Its schedulerName is mustre"),
        ({"schedulingGates": [{"name": "wait"}]}, "SchedulingGated"),
        ({"annotations": lasting("soon")}, "InvalidSpec: muster.dev/simulated-runtime"),
        ({"requests": {"memory": "1 GB"}}, "InvalidSpec"),
    ],
)
def test_a_pod_that_stays_pending_says_why_and_stops_no_other(simulate, options, reason):
    fates = simulate([node("n1"), pod("odd", **options), pod("plain")])
    assert fates["odd"]["reason"].startswith(reason)
    assert fates["plain"]["node"] == "n1"


def test_scheduler_name_replaces_the_default_names(simulate):
    manifests = [node("n1"), pod("a", scheduler="batch"), pod("b")]
    assert starts(simulate(manifests, "--scheduler-name", "batch")) == {"a": 0, "b": None}


def test_retries_do_not_run_every_few_seconds_between_pods_a_year_apart(simulate, tmp_path):
    asked = []

    class Never(Plugin):
        def on_plugin_init(self, framework):
            framework.add_pre_predicate_fn(self.refuse)

        def refuse(self, pod):
            asked.append(pod.name)
            assert len(asked) < 5000
            return Cause(Reason.REFUSED, "Never.") if pod.name == "old" else None

    register_plugin_builder("never", Never)
    (tmp_path / "config.yaml").write_text("tiers: [{plugins: [{name: never}]}]")
    old, new = pod("old", metadata=at("2029-01-31T09:00:00Z")), pod("new", metadata=at("09:00"))
    fates = simulate([node("n1"), old, new], "--config", "config.yaml")
    assert fates["old"]["reason"] == "Refused: Never."
    assert fates["new"]["boundAtSeconds"] == 365 * 86400


@pytest.mark.parametrize(
    ("config", "queues", "warnings"),
    [
        ("tiers: []", [], ["no victim policy"]),
        ("tiers: []", [queue("a")], ["no victim policy", "no fair share"]),
        ("{tiers: [], actions: allocate}", [], []),
        ("plugins: {packing: {enabled: false}}", [queue("a")], []),
    ],
)
def test_a_missing_policy_is_named_on_standard_error(muster, tmp_path, config, queues, warnings):
    (tmp_path / "config.yaml").write_text(config)
    manifests = yaml.dump_all([node("n1"), *queues]).encode()
    result = muster("simulate", "-f", "-", "--config", "config.yaml", stdin=manifests)
    assert result.returncode == 0
    for warning, line in zip(warnings, result.stderr.splitlines(), strict=True):
        assert warning in line


def test_other_kinds_are_counted_on_standard_error(muster):
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}}
    result = muster("simulate", "-f", "-", stdin=yaml.dump_all([service, service]).encode())
    assert (result.returncode, result.stderr) == (0, "muster: ignoring 2 of kind Service (v1)\n")


def test_hostile_names_stay_text(muster, simulate):
    name = "[bold]\x1b[2J\n\u202e"
    alien = {"apiVersion": "v1", "kind": name}
    manifests = [node(name), pod(name), pod("other", scheduler=name), alien]
    result = muster("simulate", "-f", "-", stdin=json.dumps(manifests).encode())
    assert (result.stdout + result.stderr).count(r"[bold]\x1b[2J\n\u202e") == 4
    assert simulate(manifests)[name]["node"] == name


ONE_CARD = [*claims.device_nodes(1, 1), *claims.nvidia_classes(), claims.claim_template("one")]
OWN_CLAIM = claims.from_template("one")


def test_the_manual_shows_the_devices_that_its_claims_get(muster):
    result = muster("simulate", "-f", EXAMPLES / "claimed-gpus.yaml")
    assert "3 of 3 pods bound" in result.stdout
    assert result.stdout in (EXAMPLES.parent / "simulate.md").read_text()


def test_a_shared_claim_keeps_its_device_until_its_last_pod_ends(simulate):
    users = [pod(f"u{n}", annotations=lasting(f"{n}m"), **claims.sharing("both")) for n in (1, 2)]
    fates = simulate([*users, pod("next", **OWN_CLAIM), claims.claim("both"), *ONE_CARD])
    assert starts(fates) == {"u1": 0, "u2": 0, "next": 120}
    assert [each["devices"] for each in fates.values()] == [["gpu.nvidia.com/n1/gpu-0"]] * 3


def test_an_evicted_pods_replacement_gets_a_claim_of_its_own(muster):
    template = {"spec": pod("", **OWN_CLAIM)["spec"]}
    header = {"apiVersion": "apps/v1", "kind": "StatefulSet"}
    web = header | {"metadata": {"name": "web", **at("09:00")}, "spec": {"template": template}}
    urgent = pod("urgent", metadata=at("09:01"), annotations=lasting("1m"), priority=9, **OWN_CLAIM)
    manifests = json.dumps([*ONE_CARD, web, urgent]).encode()
    result = json.loads(muster("simulate", "-f", "-", "-o", "json", stdin=manifests).stdout)
    found = {
        (each["name"], each["boundAtSeconds"], len(each["devices"])) for each in result["pods"]
    }
    assert found == {("web-0", 0, 1), ("urgent", 60, 1), ("web-0", 120, 1)}
    assert result["summary"]["lostGpuHours"] == pytest.approx(1 / 60, abs=1e-5)


@pytest.mark.parametrize(
    ("manifest", "why"),
    [
        (claims.allocated(claims.claim("theirs"), "n1", "gpu-0"), "'other', which does not exist"),
        (claims.claim_template("other", claims.wanted(2)), "needs 2 devices"),
        (claims.claim_template("other", claims.wanted(1, "device.driver == 'x'")), "== 'x'"),
        (claims.claim_template("other", claims.wanted(of="mig.nvidia.com")), "mig.nvidia.com"),
    ],
)
def test_a_pod_is_told_what_leaves_it_too_few_devices(simulate, manifest, why):
    fate = simulate([*ONE_CARD, manifest, pod("p", **claims.from_template("other"))])["p"]
    assert (fate["node"], fate["devices"]) == (None, [])
    assert why in fate["reason"]


def test_undated_pods_come_now_if_there_are_maintenance_windows(simulate):
    out, now = node("n1"), time.time()
    window = f"{timestamp(now + 600)}/{timestamp(now + 30 * 3600)}"
    out["metadata"]["annotations"] = {"muster.dev/maintenance": window}
    pods = simulate([out, pod("brief", 1, activeDeadlineSeconds=60), pod("endless", 1)])
    assert pods["brief"]["boundAtSeconds"] == 0
    assert pods["endless"]["boundAtSeconds"] == pytest.approx(30 * 3600, abs=300)
