"""At a limit all is well. One past it, the offender is told, and nobody else is touched."""

import io
import json
import re
import sys
from pathlib import Path

import pytest
from msgspec import structs

from muster.kube.documents import read_documents
from muster.kube.kubeconfig import select_context
from muster.kube.wire.nodes import read_node
from muster.model import limits
from muster.model.causes import Reason
from muster.model.errors import InputError
from muster.state.effects import ReportProgress
from tests.support.core import Core
from tests.support.manifests import (
    APIS,
    gang,
    member_of,
    nodes,
    owned_by,
    pod,
    pod_group,
    queue,
    sliced_node,
)

KOORDINATOR = "gang.scheduling.koordinator.sh"
HARD, SOFT = (f"{how}DuringSchedulingIgnoredDuringExecution" for how in ("required", "preferred"))


def names(count):
    return [f"x{number}" for number in range(count)]


def resources(count):
    return {f"example.com/{name}": "1" for name in names(count)}


def in_group(dialect, quorum=1, **spec):
    return [pod_group(dialect, "g", quorum, **spec), pod("g-0", **member_of(dialect, "g"))]


def of_job(count):
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j", "uid": "j"}}
    member = pod("g-0", labels={"muster.dev/pod-group": "g"}, metadata=owned_by("Job", "j"))
    return [job | {"spec": {"parallelism": count}}, member]


def ring(count):
    """No gang names more than one other."""
    links = ["g", *names(count - 1)]
    pairs = zip(links, [*links[1:], links[0]], strict=True)
    return [each for name, to in pairs for each in gang(name, [0], settings={"gang-group": to})]


def of_koordinator(groups):
    keys = {"name": "g", "min-available": "1", "groups": groups}
    return [pod("g-0", annotations={f"{KOORDINATOR}/{key}": text for key, text in keys.items()})]


def on_nodes(terms):
    return [pod("g-0", affinity={"nodeAffinity": {HARD: {"nodeSelectorTerms": terms}}})]


def godel_rules(**rules):
    return in_group("godel", affinity={"podGroupAffinity": rules})


def with_ports(count):
    manifest = pod("g-0")
    manifest["spec"]["containers"][0]["ports"] = [{"hostPort": n + 1} for n in range(count)]
    return [manifest]


def nested_queues(count):
    parents = ["", *names(count)]
    tree = [queue(name, parent=parents[at]) for at, name in enumerate(names(count))]
    return [*tree, pod("g-0", labels={"muster.dev/queue": parents[-1]})]


def absent(count):
    return {"matchExpressions": [{"key": key, "operator": "DoesNotExist"} for key in names(count)]}


CASES = {
    "min-member": (limits.GANG_SIZE, lambda n: gang("g", [0], quorum=n)),
    "parallelism": (limits.GANG_SIZE, of_job),
    **{name: (limits.GANG_SIZE, lambda n, name=name: in_group(name, n)) for name in APIS},
    "gang-group": (
        limits.GANG_GROUP_SIZE,
        lambda n: gang("g", [0], settings={"gang-group": ",".join(names(n))}),
    ),
    "ring": (limits.GANG_GROUP_SIZE, ring),
    "groups": (limits.GANG_GROUP_SIZE, lambda n: of_koordinator(json.dumps(names(n)))),
    "annotation": (
        limits.ANNOTATION_LENGTH,
        lambda n: gang("g", [0], settings={"wait-time": "1s".ljust(n)}),
    ),
    "long groups": (limits.ANNOTATION_LENGTH, lambda n: of_koordinator("[]".ljust(n))),
    "gang name": (limits.NAME_LENGTH, lambda n: [pod("g-0", **member_of("volcano", "g" * n))]),
    "role": (
        limits.NAME_LENGTH,
        lambda n: gang("g", [0], annotations={"volcano.sh/task-spec": "r" * n}),
    ),
    "roles": (
        limits.ROLES,
        lambda n: in_group("volcano", n, minTaskMember=dict.fromkeys(names(n), 1)),
    ),
    "topology": (
        limits.TOPOLOGY_KEYS,
        lambda n: godel_rules(preferred=[{"topologyKey": key} for key in names(n)]),
    ),
    "members' topology": (
        limits.TOPOLOGY_KEYS,
        lambda n: [
            gang("g", [0], first=at, settings={"required-topology": key})[0]
            for at, key in enumerate(names(n))
        ],
    ),
    "requests": (limits.RESOURCE_NAMES, lambda n: [pod("g-0", requests=resources(n))]),
    "minResources": (
        limits.RESOURCE_NAMES,
        lambda n: in_group("volcano", minResources=resources(n)),
    ),
    "queue's resources": (
        limits.RESOURCE_NAMES,
        lambda n: [queue("q", limit=resources(n)), pod("g-0", labels={"muster.dev/queue": "q"})],
    ),
    "queue depth": (limits.QUEUE_DEPTH, nested_queues),
    "pod terms": (
        limits.POD_TERMS,
        lambda n: [
            pod("g-0", affinity={"podAntiAffinity": {HARD: [{"topologyKey": k} for k in names(n)]}})
        ],
    ),
    "node terms": (limits.EXPRESSIONS, lambda n: on_nodes([{}] * n)),
    "expressions": (limits.EXPRESSIONS, lambda n: on_nodes([absent(n - 1)])),
    "group's terms": (
        limits.EXPRESSIONS,
        lambda n: godel_rules(nodeSelector={"nodeSelectorTerms": [{}] * n}),
    ),
    "values": (
        limits.SELECTOR_VALUES,
        lambda n: on_nodes(
            [{"matchExpressions": [{"key": "k", "operator": "In", "values": names(n)}]}]
        ),
    ),
    "tolerations": (limits.TOLERATIONS, lambda n: [pod("g-0", tolerations=[{"key": "k"}] * n)]),
    "ports": (limits.HOST_PORTS, with_ports),
    "claims": (
        limits.CLAIMS,
        lambda n: [
            pod("g-0", volumes=[{"persistentVolumeClaim": {"claimName": c}} for c in names(n)])
        ],
    ),
}


def assert_holds_at(limit, build):
    within = Core(*nodes(1, 8), *build(limit.most)).cause("g-0")
    assert within is None or "Muster's limit" not in within.message

    core = Core(*nodes(1, 8), *build(limit.most + 1), pod("other", 1))
    assert limit.complaint in core.cause("g-0").message
    assert core.cause("g-0").reason in (Reason.INVALID, Reason.WAITING_FOR_QUEUE)
    assert "other" in core.bound
    return core


@pytest.mark.parametrize("case", CASES)
def test_an_object_past_a_limit_waits_and_says_which(case):
    assert_holds_at(*CASES[case])


@pytest.mark.parametrize(
    "build",
    [
        lambda n: gang("g", [0] * n, quorum=1),
        lambda n: [
            *gang("g", [0] * 3, settings={"gang-group": "h"}),
            *gang("h", [0] * (n - 3), settings={"gang-group": "g"}),
        ],
    ],
    ids=["gang", "group"],
)
def test_the_members_that_there_are_count_as_well(monkeypatch, build):
    monkeypatch.setattr(limits, "GANG_SIZE", structs.replace(limits.GANG_SIZE, most=6))
    core = assert_holds_at(limits.GANG_SIZE, build)
    core.delete("Pod", "g-2")
    core.add(*([] if "g-0" in core.bound else [pod_group("volcano", "g", 2)]))
    assert "g-0" in core.bound


def test_a_gang_that_grows_past_the_limit_keeps_what_runs(monkeypatch):
    monkeypatch.setattr(limits, "GANG_SIZE", structs.replace(limits.GANG_SIZE, most=3))
    core = Core(*nodes(1, 8), *gang("g", [1] * 3))
    core.add(*gang("g", [1], first=3, quorum=3))
    core.wait(3600)
    assert (len(core.bound), core.released) == (3, [])
    assert core.cause("g-3").reason is Reason.INVALID


def test_an_operator_is_not_invited_to_create_too_many_pods():
    huge = pod_group("volcano", "g", limits.GANG_SIZE.most + 1)
    core = Core(*nodes(1, 8), huge, scheduler_names=["volcano"])
    progress = core.emitted(ReportProgress)[-1].progress
    assert not progress.admitted
    assert limits.GANG_SIZE.complaint in progress.problem.message


@pytest.mark.parametrize("excess", [0, 1])
def test_a_node_with_too_many_cards_offers_none(excess):
    cards = [
        {"uuid": name, "index": at, "model": "m", "memoryMiB": 16000}
        for at, name in enumerate(names(limits.CARDS.most + excess))
    ]
    node = sliced_node("n")
    inventory = json.dumps({"v": 1, "cards": cards})
    node["metadata"]["annotations"] = {"muster.dev/gpu-inventory": inventory}
    assert (limits.CARDS.complaint in read_node(json.dumps(node).encode()).cards.problem) == excess


def laughs(first, levels, width):
    lines = (f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * width)}]" for n in range(1, levels))
    return "\n".join([f"k0: &k0 {first}", *lines])


def merges(levels):
    lines = (f"k{n}: &k{n} {{<<: [*k{n - 1}, *k{n - 1}]}}" for n in range(1, levels))
    return "\n".join(["k0: &k0 {a: b}", *lines])


READERS = {"manifest": read_documents, "kubeconfig": lambda path: select_context([path], None)}
BOMBS = {
    "values": (limits.ALIASED_VALUES, laughs("x", 12, 10)),
    "merges": (limits.ALIASED_VALUES, merges(40)),
    "text": (limits.ALIASED_TEXT, laughs("x" * 10_000, 4, 100)),
    "flow": (limits.NESTING, "a: " + "[" * 100 + "]" * 100),
    "block": (limits.NESTING, "- " * 101 + "a"),
    "json": (limits.NESTING, "[" * 101 + "]" * 101),
    "itself": (limits.NESTING, "&a {<<: *a}"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_file_that_would_explode_is_refused(tmp_path, reader, bomb):
    limit, text = BOMBS[bomb]
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=limit.complaint):
        READERS[reader](tmp_path / "file")


@pytest.mark.parametrize("text", ["[" * 100 + "]" * 100, "- " * 100 + "a", merges(5)])
def test_a_file_within_the_limits_is_read(tmp_path, text):
    (tmp_path / "file").write_text(text)
    assert len(read_documents(tmp_path / "file")) == 1


@pytest.mark.parametrize("reader", READERS)
def test_a_huge_file_is_refused_by_its_size(tmp_path, reader):
    with (tmp_path / "file").open("wb") as file:
        file.truncate(limits.FILE_BYTES.most + 1)
    with pytest.raises(InputError, match=limits.FILE_BYTES.complaint):
        READERS[reader](tmp_path / "file")


def test_a_pipe_is_not_read_to_its_end(monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", structs.replace(limits.FILE_BYTES, most=100))
    pipe = io.BytesIO(b"#" * 2**22)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe))
    with pytest.raises(InputError, match="more than 100 bytes"):
        read_documents(Path("-"))
    assert pipe.read(1)


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    stated = set(re.findall(r"\| ([0-9,]+ [-a-z ]+?) (?:\(.*\) )?\|", manual))
    enforced = (each for each in vars(limits).values() if isinstance(each, limits.Limit))
    assert stated == {f"{each.most:,} {each.what}" for each in enforced}
