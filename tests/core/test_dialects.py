"""The adapters alone: manifests in, and memberships and settings out."""

import pytest

from muster.kube.dialects.membership import read_membership
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangSpec, MatchPolicy, Mode
from muster.model.steps import GODEL_LOCK
from muster.model.wire import Metadata, timestamp
from tests.support.dialects import CRD_DIALECTS, NOW, read_group
from tests.support.manifests import member_of

KOORDINATOR = "gang.scheduling.koordinator.sh"
SIG = "pod-group.scheduling.sigs.k8s.io"


def read_pod(scheduler="muster", **metadata):
    """The pod's gang or, for a pod in none, what is wrong with its keys."""
    membership, settings = read_membership(Metadata("p", "team", **metadata), scheduler)
    return membership, None if membership else settings.problem


def prefixed(prefix, keys):
    return {f"{prefix}/{key}": value for key, value in keys.items()}


def spec_of(prefix, keys):
    membership, _ = read_pod(annotations=prefixed(prefix, keys))
    return membership.spec


# Membership


@pytest.mark.parametrize(
    ("table", "key", "dialect", "needs_pod_group"),
    [
        ("annotations", "muster.dev/pod-group", "muster", False),
        ("labels", "muster.dev/pod-group", "muster", False),
        ("annotations", "godel.bytedance.com/pod-group-name", "godel", True),
        ("labels", "godel.bytedance.com/pod-group-name", "godel", True),
        ("annotations", f"{KOORDINATOR}/name", "koordinator", False),
        ("labels", f"{SIG}/name", "koordinator", False),
        ("labels", SIG, "koordinator", True),
        ("labels", "scheduling.x-k8s.io/pod-group", "scheduler-plugins", True),
        ("annotations", "scheduling.k8s.io/group-name", "volcano", True),
        ("annotations", "pod-group-name", "kai", True),
        ("labels", "kueue.x-k8s.io/pod-group-name", "kueue", False),
    ],
)
def test_each_key_names_a_gang(table, key, dialect, needs_pod_group):
    membership, problem = read_pod(**{table: {key: "g"}})
    assert problem is None
    assert (membership.dialect, membership.name) == (dialect, "g")
    assert membership.needs_pod_group is needs_pod_group


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"labels": {"app": "web"}},
        {"labels": {"scheduling.x-k8s.io/pod-group": ""}},
        {"annotations": {"scheduling.volcano.sh/group-name": "g"}},
        {"annotations": {"scheduling.volcano.sh/queue-name": "default"}},
        {"annotations": {"kueue.x-k8s.io/podset-required-topology": "rack"}},
        {"annotations": {"muster.dev/simulated-runtime": "1m", "muster.dev/trace-id": "0"}},
    ],
    ids=str,
)
def test_other_keys_leave_a_pod_plain(metadata):
    assert read_pod(**metadata) == (None, None)


@pytest.mark.parametrize(
    ("scheduler", "dialects", "winner"),
    [
        ("muster", ["muster", *CRD_DIALECTS], "muster"),
        ("muster", CRD_DIALECTS, "godel"),
        ("muster", ["koordinator", "scheduler-plugins", "volcano"], "volcano"),
        ("muster", ["koordinator", "scheduler-plugins"], "scheduler-plugins"),
        ("godel-scheduler", ["muster", *CRD_DIALECTS], "godel"),
        ("koord-scheduler", ["muster", *CRD_DIALECTS], "koordinator"),
        ("scheduler-plugins-scheduler", ["muster", *CRD_DIALECTS], "scheduler-plugins"),
        ("volcano", ["muster", *CRD_DIALECTS], "volcano"),
        ("volcano", ["koordinator"], "koordinator"),
    ],
)
def test_precedence_between_dialects(scheduler, dialects, winner):
    metadata = {"labels": {}, "annotations": {}}
    for dialect in dialects:
        for table, keys in member_of(dialect, f"{dialect}-gang").items():
            metadata[table] |= keys
    membership, _ = read_pod(scheduler, **metadata)
    assert (membership.dialect, membership.name) == (winner, f"{winner}-gang")


def test_precedence_within_koordinator():
    annotations = prefixed(KOORDINATOR, {"name": "c", "min-available": "3", "mode": "NonStrict"})
    lightweight = prefixed(SIG, {"name": "b", "min-available": "2"})

    by_label, _ = read_pod(annotations=annotations, labels=lightweight)
    assert (by_label.name, by_label.spec.min_member, by_label.spec.mode) == ("b", 2, "NonStrict")

    by_pod_group, _ = read_pod(annotations=annotations, labels=lightweight | {SIG: "a"})
    assert (by_pod_group.name, by_pod_group.spec) == ("a", GangSpec())


def test_a_role_annotation_beats_the_label():
    role = "volcano.sh/task-spec"
    annotations = member_of("volcano", "g")["annotations"]
    assert read_pod(annotations=annotations, labels={role: "ps"})[0].role == "ps"
    assert read_pod(annotations=annotations | {role: "w"}, labels={role: "ps"})[0].role == "w"


@pytest.mark.parametrize(
    ("table", "key", "value", "reason"),
    [
        ("annotations", "muster.dev/pod-group", "", Reason.INVALID),
        ("annotations", "muster.dev/pod-group", "other/g", Reason.INVALID),
        ("annotations", "muster.dev/min-member", "2", Reason.INVALID),
        ("labels", "muster.dev/min-member", "2", Reason.INVALID),
        ("annotations", "muster.dev/podgroup", "g", Reason.UNSUPPORTED),
        ("labels", "muster.dev/podgroup", "g", Reason.UNSUPPORTED),
        ("labels", "muster.dev/queue", "a b", Reason.INVALID),
        ("labels", "muster.dev/required-topology", "rack", Reason.INVALID),
        ("annotations", "muster.dev/preferred-topology", "a b", Reason.INVALID),
        ("annotations", "kueue.x-k8s.io/podset-slice-required-topology", "r", Reason.INVALID),
        ("annotations", "scheduling.volcano.sh/group-min-member", "2", Reason.UNSUPPORTED),
        ("annotations", "scheduling.volcano.sh/queue-name", "a b", Reason.INVALID),
    ],
)
def test_a_pod_is_never_bound_alone_past_a_gang_key(table, key, value, reason):
    membership, problem = read_pod(**{table: {key: value}})
    assert (membership, problem.reason) == (None, reason)
    assert key in problem.message or "no muster.dev/pod-group" in problem.message


# Settings


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("min-member", "4", GangSpec(min_member=4)),
        ("mode", "NonStrict", GangSpec(mode=Mode.NON_STRICT)),
        ("wait-time", "1m30s", GangSpec(wait_seconds=90)),
        ("repair-timeout", "1.5h", GangSpec(repair_seconds=5400)),
        ("gang-group", "ps, other/w", GangSpec(gang_group=("other/w", "team/ps"))),
        ("gang-group", '["ps", "team/ps"]', GangSpec(gang_group=("team/ps",))),
    ],
)
def test_muster_settings(key, text, expected):
    assert spec_of("muster.dev", {"pod-group": "g", key: text}) == expected


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *(("min-member", text) for text in ("", "0", "-1", "2.5", "two", "2147483648", "٢")),
        *(("mode", text) for text in ("", "strict")),
        *(("wait-time", text) for text in ("30", "1d", "0", "-5s")),
        ("repair-timeout", "never"),
        *(("gang-group", text) for text in ("", "a,,b", "a/b/c", "[1]", '["a"')),
    ],
)
def test_a_bad_muster_setting_is_named(key, text):
    problem = spec_of("muster.dev", {"pod-group": "g", key: text}).problem
    assert problem.reason is Reason.INVALID
    assert f"muster.dev/{key}" in problem.message


@pytest.mark.parametrize(
    ("key", "text", "field", "expected"),
    [
        ("min-available", "0", "min_member", 0),
        ("min-available", "xxx", "min_member", None),
        ("total-number", "5", "total_members", 5),
        ("total-number", "0", "total_members", None),
        ("waiting-time", "30s", "wait_seconds", 30),
        *(("waiting-time", text, "wait_seconds", None) for text in ("0", "-20s", "30", "soon")),
        ("mode", "NonStrict", "mode", Mode.NON_STRICT),
        ("mode", "nonstrict", "mode", None),
        ("groups", '["a/x", "y"]', "gang_group", ("a/x", "team/y")),
        ("groups", '["team/g", "team/job:1"]', "gang_group", ("team/g", "team/job:1")),
        *(("groups", text, "gang_group", None) for text in ("", "[]", "a,b", "[1]")),
        ("match-policy", "only-waiting", "match_policy", MatchPolicy.ONLY_WAITING),
        ("match-policy", "other", "match_policy", MatchPolicy.ONCE_SATISFIED),
    ],
)
def test_koordinator_settings_fall_back_to_defaults(key, text, field, expected):
    spec = spec_of(KOORDINATOR, {"name": "g", "min-available": "2", key: text})
    assert (getattr(spec, field), spec.problem) == (expected, None)


def test_koordinator_reads_the_older_key_for_the_match_policy():
    group = read_group("koordinator", annotations={f"{SIG}/match-policy": "waiting-and-running"})
    assert group.spec.match_policy is MatchPolicy.WAITING_AND_RUNNING


@pytest.mark.parametrize(
    ("dialect", "fields", "field", "expected"),
    [
        *((dialect, {}, "min_member", 2) for dialect in CRD_DIALECTS),
        *((dialect, {"minResources": None}, "min_resources", None) for dialect in CRD_DIALECTS),
        ("godel", {"priorityClassName": "high"}, "priority_class", "high"),
        ("godel", {"scheduleTimeoutSeconds": 30}, "wait_seconds", None),
        ("koordinator", {"scheduleTimeoutSeconds": 30}, "wait_seconds", 30),
        ("koordinator", {"scheduleTimeoutSeconds": -1}, "wait_seconds", None),
        ("volcano", {"priorityClassName": "high"}, "priority_class", "high"),
        ("volcano", {"minTaskMember": {"ps": 1, "w": 0}}, "role_minimums", (("ps", 1),)),
        ("volcano", {"minTaskMember": {"ps": 1, "w": 2}}, "role_minimums", None),
        ("volcano", {"queue": "default"}, "min_member", 2),
    ],
)
def test_pod_group_settings(dialect, fields, field, expected):
    spec = read_group(dialect, **fields).spec
    assert (getattr(spec, field), spec.problem) == (expected, None)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"cpu": 2, "memory": "1Ki", "pods": "0"}, {"cpu": 2000, "memory": 1024}),
        ({"requests.cpu": "1500m"}, {"cpu": 1500}),
        ({"cpu": "2", "requests.cpu": "2", "limits.cpu": "4", "count/pods": "2"}, {"cpu": 2000}),
        ({"nvidia.com/gpu": "4", "requests.nvidia.com/gpu": "2"}, {"nvidia.com/gpu": 4}),
    ],
)
@pytest.mark.parametrize("dialect", ["koordinator", "scheduler-plugins", "volcano"])
def test_min_resources_in_the_spellings_of_a_quota(dialect, stated, expected):
    assert dict(read_group(dialect, minResources=stated).spec.min_resources) == expected


@pytest.mark.parametrize(
    ("on_pod", "timeout", "on_group", "expected"),
    [(None, 0, None, 60), ("5m", 0, None, 300), ("5m", 30, None, 30), ("5m", 30, "10s", 10)],
)
def test_a_stated_wait_time_beats_the_dialects_default(on_pod, timeout, on_group, expected):
    def waits(text):
        return {"muster.dev/wait-time": text} if text else {}

    dialect = "scheduler-plugins"
    membership, _ = read_pod(annotations=waits(on_pod), **member_of(dialect, "g"))
    group = read_group(dialect, scheduleTimeoutSeconds=timeout, annotations=waits(on_group))
    assert group.spec.over(membership.spec).wait_seconds == expected


@pytest.mark.parametrize(
    ("dialect", "min_member", "fields", "reason", "words"),
    [
        *((dialect, -1, {}, Reason.INVALID, "minMember") for dialect in CRD_DIALECTS),
        *((dialect, "two", {}, Reason.INVALID, "minMember") for dialect in CRD_DIALECTS),
        ("godel", 0, {}, Reason.INVALID, "at least 1"),
        ("godel", 2, {"scheduleTimeoutSeconds": "soon"}, Reason.INVALID, "scheduleTimeout"),
        ("godel", 2, {"affinity": {"podGroupAffinity": {"required": [{}]}}}, "InvalidSpec", "key"),
        (
            "godel",
            2,
            {"affinity": {"podGroupAntiAffinity": {"required": [{"topologyKey": "rack"}]}}},
            Reason.UNSUPPORTED,
            "podGroupAntiAffinity",
        ),
        ("koordinator", 2, {"minResources": {"cpu": "lots"}}, Reason.INVALID, "lots"),
        ("volcano", 2, {"networkTopology": {"mode": "firm"}}, Reason.INVALID, "networkTopology"),
        ("volcano", 2, {"subGroupPolicy": [{"subGroupSize": 0}]}, Reason.INVALID, "subGroupSize"),
    ],
)
def test_a_bad_pod_group_says_what_is_wrong(dialect, min_member, fields, reason, words):
    problem = read_group(dialect, min_member, **fields).spec.problem
    assert problem.reason == reason
    assert words in problem.message


def test_a_godel_pod_group_that_is_being_deleted_starts_nothing():
    problem = read_group("godel", metadata={"deletionTimestamp": timestamp(NOW)}).spec.problem
    assert problem == Cause(Reason.WAITING_FOR_POD_GROUP, "Its PodGroup is being deleted.")


@pytest.mark.parametrize(
    ("timeout", "phase", "lock", "deadline", "timed_out"),
    [
        (0, "Pending", None, None, False),
        (30, "Pending", None, NOW + 30, False),
        (30, "Scheduled", "binder", None, False),
        (30, "Pending", "pg-controller", NOW + 30, True),
        (0, "Timeout", None, None, True),
    ],
)
def test_godel_deadline(timeout, phase, lock, deadline, timed_out):
    group = read_group(
        "godel",
        scheduleTimeoutSeconds=timeout,
        status={"phase": phase},
        annotations={GODEL_LOCK: lock} if lock else {},
    )
    assert (group.deadline, group.timed_out, group.needs_lock) == (deadline, timed_out, not lock)
