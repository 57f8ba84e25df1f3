"""Our parsers give the right value or a clear refusal, and what they accept harms nobody else.

The examples are the same in every run. FUZZ_TIMES=100 draws a hundred times as many, afresh.
"""

import copy
import json
import math
import os
from contextlib import suppress
from decimal import Decimal, localcontext

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from muster.kube.changes import LineBuffer
from muster.kube.dialects.membership import ADAPTERS
from muster.kube.documents import read_documents
from muster.kube.watch import Watch, _GarbledError
from muster.kube.wire.nesting import shallow
from muster.kube.wire.queues import write_quota
from muster.model import limits
from muster.model.durations import parse_duration
from muster.model.errors import InputError
from muster.model.placements import Placement
from muster.model.queues import Queue
from muster.model.resources import parse_milli
from muster.state.effects import RecordFailure, ReportProgress
from tests.support.core import Core
from tests.support.manifests import (
    APIS,
    gang,
    member_of,
    nodes,
    pod,
    pod_group,
    queue,
    queued_job,
    slice_of,
    sliced_node,
)

TIMES = int(os.environ.get("FUZZ_TIMES", 1))


def fuzz(examples):
    return settings(
        max_examples=examples * TIMES,
        derandomize=TIMES == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=1), max_size=12).map("".join)


DEEP = "[" * 5000 + "]" * 5000
NUMBERS = ("0", "1", "9", "007", ".", "+", "-", " ", "9" * 40, "9" * 5000, "٣", "_", "\n")
QUANTITIES = made_of(*NUMBERS, "e", "E", "e999", "e-999", "Ki", "Ei", "m", "n", "k")
DURATIONS = made_of(*NUMBERS, "ns", "us", "µs", "ms", "s", "m", "h", "d", "inf", "1e3")
DECIMALS = st.decimals(0, 10**6, places=3)
TEXTS = st.sampled_from(
    [
        *("", " ", "0", "1", "2", "-1", "2147483647", "1e999", "1e-999", "9Ei", "1n", "true", "g"),
        *("1ns", "10s", "2562047h", "NonStrict", "q", "a/b/c", "/", ",", "[]", '["g", ""]', "\x00"),
        *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "default/g", DEEP),
        *("Running", "Timeout", "Succeeded", "Gt", "Exists", "x" * 300),
    ]
) | st.text(max_size=5)
SCALARS = st.one_of(
    TEXTS,
    st.sampled_from([None, True, 0, 1, -1, 2**31 - 1, -(2**31), 2**63 - 1, 1e308, 5e-324, 0.5]),
)
KEYS = TEXTS.filter(lambda text: text != DEEP)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
)


def assert_is_one_short_line(error):
    assert str(error).isprintable()
    assert len(str(error)) < 1000


@fuzz(100)
@given(QUANTITIES, DURATIONS)
def test_any_text_is_a_value_or_a_refusal(quantity, duration):
    for parse, text, least, most in (
        (parse_milli, quantity, 0, math.inf),
        (parse_duration, duration, -(2**63) / 1e9, 2**63 / 1e9),
    ):
        try:
            assert least <= parse(text) <= most
        except InputError as error:
            assert_is_one_short_line(error)


SCALES = {"n": "1e-9", "m": "1e-3", "": 1, "G": "1e9", "e-2": "1e-2", "E3": 1000, "Ei": 2**60}
UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60}


@fuzz(50)
@given(
    DECIMALS,
    st.sampled_from(list(SCALES)),
    st.lists(st.tuples(DECIMALS, st.sampled_from(list(UNITS))), min_size=1, max_size=5),
)
def test_well_formed_text_has_its_exact_value(number, suffix, terms):
    with localcontext(prec=100):
        assert parse_milli(f"{number}{suffix}") == math.ceil(
            number * Decimal(SCALES[suffix]) * 1000
        )
    seconds = sum(float(count) * UNITS[unit] for count, unit in terms)
    text = "".join(f"{count}{unit}" for count, unit in terms)
    assert parse_duration(text) == pytest.approx(seconds) == -parse_duration(f"-{text}")


RECORD = {"v": 1, "plan": "p", "epoch": 1, "at": 1_700_000_000, "run": "", "quorum": 2}
RECORD |= {"queue": "q", "priority": 1, "until": 1, "backfill": True, "peers": ["a"], "new": 0}
SETTINGS = {"wait-time": "1m", "repair-timeout": "1m", "max-runtime": "1h", "queue": "q"}
SETTINGS |= {"mode": "Strict", "gang-group": "g", "preemptible": "true", "preferred-topology": "z"}
KOORDINATOR = {"name": "g", "min-available": "1", "total-number": "2", "waiting-time": "1s"}
KOORDINATOR |= {"groups": '["g"]', "mode": "Strict", "match-policy": "only-waiting"}
EXPRESSIONS = {"matchExpressions": [{"key": "k", "operator": "NotIn", "values": ["1"]}]}
TERM = {"topologyKey": "kubernetes.io/hostname", "labelSelector": EXPRESSIONS}
SOFT = "preferredDuringSchedulingIgnoredDuringExecution"
TIME = "2023-11-14T22:13:20Z"
AMOUNTS = {"cpu": "1", "nvidia.com/gpu": "1", "limits.cpu": "1"}
CARD = {"uuid": "u", "index": 0, "model": "m", "memoryMiB": 16000, "reservedMiB": 0}


class Embedded(dict):
    """An annotation's JSON, which is changed as a value and then written as text."""


def with_group(dialect):
    condition = {"type": "Scheduled", "phase": "Pending", "lastTransitionTime": TIME}
    group = pod_group(
        dialect,
        "g",
        2,
        annotations={"muster.dev/admitted": f"u {TIME}", "muster.dev/queue": "q"},
        metadata={"uid": "u"},
        minResources=AMOUNTS,
        minTaskMember={"w": 0},
        scheduleTimeoutSeconds=60,
        priorityClassName="",
        affinity={"podGroupAffinity": {"preferred": [{"topologyKey": "z"}]}},
    )
    status = {"phase": "Pending", "conditions": [condition], "scheduleStartTime": TIME}
    members = (pod(f"g-{at}", 1, **member_of(dialect, "g")) for at in range(2))
    return [group | {"status": status}, *members]


def running_member():
    member, waiting = gang("g", [1, 1], settings=SETTINGS, activeDeadlineSeconds=60)
    member["metadata"]["annotations"] |= {"muster.dev/placement": Embedded(RECORD)}
    member["metadata"]["annotations"] |= {"muster.dev/gpu": "0"}
    member["spec"] |= {"nodeName": "sliced", "terminationGracePeriodSeconds": 30}
    return [member | {"status": {"phase": "Running", "startTime": TIME}}, waiting]


def agents_node():
    node = sliced_node("other")
    inventory = Embedded(v=1, cards=[CARD | {"mostClients": 48, "strays": []}])
    node["metadata"]["annotations"] = {"muster.dev/gpu-inventory": inventory}
    return [node, pod("p", requests=slice_of(2))]


# The first object of each is the one that is changed.
SAMPLES = {
    "pod": gang(
        "g",
        [1],
        settings=SETTINGS,
        requests={"cpu": 1, "memory": "1Gi"},
        overhead={"cpu": "1m"},
        priority=1,
        activeDeadlineSeconds=60,
        tolerations=[{"key": "k", "operator": "Exists"}],
        topologySpreadConstraints=[TERM | {"maxSkew": 1, "minDomains": 1}],
        affinity={
            "nodeAffinity": {SOFT: [{"weight": 1, "preference": EXPRESSIONS}]},
            "podAntiAffinity": {SOFT: [{"weight": 1, "podAffinityTerm": TERM}]},
        },
    ),
    "slice": [pod("p", requests=slice_of(2))],
    "koordinator pod": [
        pod(
            "p",
            annotations={f"gang.scheduling.koordinator.sh/{k}": v for k, v in KOORDINATOR.items()},
        )
    ],
    "placement": running_member(),
    "queue": [
        queue("r", parent="q", guarantee=AMOUNTS, limit=AMOUNTS, weight=2, namespaces=["default"]),
        pod("p", 1),
        pod("p2", 1),
    ],
    "job": [queued_job("j", "q", completions=2)],
    "inventory": agents_node(),
    **{dialect: with_group(dialect) for dialect in APIS},
}
FIXED = ("apiVersion", "kind", "name", "namespace", "uid", "creationTimestamp")


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        if key not in FIXED:
            if path:
                yield *path, key
            if isinstance(child, dict | list):
                yield from places(child, (*path, key))


def written(value):
    if isinstance(value, Embedded):
        return json.dumps(value).replace(json.dumps(DEEP), DEEP)
    return {k: written(v) for k, v in value.items()} if isinstance(value, dict) else value


@st.composite
def changed(draw, manifest):
    """Mostly a value of the same type, since the API server lets few others through."""
    manifest = copy.deepcopy(manifest)
    for _ in range(draw(st.integers(1, 3))):
        *path, last = draw(st.sampled_from(list(places(manifest))))
        parent = manifest
        for key in path:
            parent = parent[key]
        alike = {str: TEXTS, int: SCALARS | st.integers(-(2**63), 2**63 - 1)}
        parent[last] = draw(alike.get(type(parent[last]), VALUES))
    return written(manifest)


@pytest.mark.parametrize("sample", SAMPLES)
@fuzz(10)
@given(data=st.data())
def test_an_odd_object_is_refused_or_read_and_others_go_on(sample, data):
    first, *rest = SAMPLES[sample]
    core = Core(*nodes(2, 8), sliced_node("sliced"), queue("q"), *rest)
    with suppress(msgspec.MsgspecError, InputError):  # The service logs these, and goes on.
        core.add(data.draw(changed(first)), run=False)
    core.add(pod("bystander", metadata={"namespace": "other"}))
    core.wait(120)
    assert "other/bystander" in core.bound
    assert not core.emitted(RecordFailure)
    for each in core.emitted(ReportProgress):
        report = ADAPTERS[each.group.key.dialect].report(each.group, each.progress, core.now)
        msgspec.json.encode(report)
    for each in core.state.views.catalog.of(Queue).values():
        write_quota(each.guarantee | each.limit)


@fuzz(50)
@given(st.dictionaries(st.sampled_from(list(RECORD)), VALUES, max_size=2), st.integers(1, 300))
def test_a_placement_record_is_absent_or_survives_being_written_again(changes, length):
    text = written(Embedded(RECORD | changes))
    if record := Placement.parse(text):
        assert Placement.parse(record.dump()) == record
    assert length >= len(text) or Placement.parse(text[:length]) is None


def test_records_that_are_nested_too_deep_are_only_unreadable():
    assert Placement.parse(written(Embedded(RECORD, new=DEEP))) is None
    node, waiting = copy.deepcopy(SAMPLES["inventory"])
    node["metadata"]["annotations"]["muster.dev/gpu-inventory"]["new"] = DEEP
    assert not Core(written(node), waiting).bound


@pytest.mark.parametrize("rule", ["nodeAffinity", "podAntiAffinity"])
@pytest.mark.parametrize("weight", [101, -(2**63)])
def test_a_weight_that_the_api_server_would_refuse_is_refused(rule, weight):
    manifest = copy.deepcopy(SAMPLES["pod"][0])
    manifest["spec"]["affinity"][rule][SOFT][0]["weight"] = weight
    with pytest.raises(msgspec.ValidationError, match="weight"):
        Core(manifest)


def event(kind, name, version, payload=None):
    metadata = {"name": name, "uid": name, "resourceVersion": str(version)}
    text = json.dumps({"type": kind, "object": {"metadata": metadata, "spec": payload}})
    return text.replace(json.dumps(DEEP), DEEP).encode()


EVENTS = st.lists(
    st.tuples(st.sampled_from(["ADDED", "DELETED", "BOOKMARK"]), st.sampled_from("ab"), VALUES),
    max_size=6,
)


@fuzz(60)
@given(EVENTS, st.data())
async def test_a_watch_delivers_each_whole_line_however_the_stream_is_cut(events, data):
    delivered, expected, present = [], [], set()

    async def deliver(changes):
        delivered.extend(type(each).__name__ for each in changes)

    for kind, name, _ in events:
        if kind == "ADDED":
            expected.append("Updated")
            present.add(name)
        elif kind == "DELETED" and name in present:
            expected.append("Removed")
            present.remove(name)
    lines = [event(kind, name, at, payload) for at, (kind, name, payload) in enumerate(events)]
    last = event("ADDED", "c", 99, data.draw(VALUES))
    at = data.draw(st.integers(1, len(last) - 1))
    junk = data.draw(st.sampled_from([b"", b"\n", b"\xff\n", b'"}\n', b"[" * 5000 + b"\n"]))
    stream = b"\n".join([*lines, last[:at] + junk])
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=8)))

    watch, buffer = Watch(None, "", deliver), LineBuffer()
    with suppress(_GarbledError):
        for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
            await watch._consume(buffer.feed(stream[start:end]))
    assert delivered == expected


@fuzz(50)
@given(VALUES, st.integers(90, 110))
def test_only_what_lies_too_deep_is_dropped(value, depth):
    def pruned(value, left):
        if not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            return [pruned(each, left - 1) for each in value] if left else None
        return {key: pruned(each, left - 1) for key, each in value.items()} if left else None

    for _ in range(depth):
        value = {'"]\\': value, "after": ["}"]}
    assert json.loads(shallow(json.dumps(value).encode())) == pruned(value, limits.NESTING.most)


YAML = made_of(
    *("a", ": ", "- ", "\n", "\n  ", "? ", "[", "]", "{", "}", ", ", "&a ", "*a ", "<<: ", "---\n"),
    *(
        '"',
        "'",
        "|",
        "#",
        "\t",
        "\\U",
        "\\ud800",
        "0x",
        "0b_",
        "1e9",
        ".nan",
        "=",
        "1:2",
        "9" * 5000,
    ),
    *(f"!!{tag} " for tag in ("int", "float", "bool", "binary", "set", "omap", "pairs", "map")),
)


@fuzz(100)
@given(YAML, st.sampled_from(["utf-8", "utf-16"]))
def test_any_file_is_documents_or_one_line(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "fuzz.yaml"
    path.write_bytes(text.encode(encoding))
    try:
        msgspec.json.encode(read_documents(path))
    except InputError as error:
        assert_is_one_short_line(error)
