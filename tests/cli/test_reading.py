"""Manifests and configs as people save them, and one clear line for those that are wrong."""

import codecs
import json

import pytest
import yaml

from tests.support.command import complaint
from tests.support.manifests import node, pod

OBJECTS = [node("n1"), pod("p", gpus=1, annotations={"note": "café"})]
YAML = yaml.dump_all(OBJECTS, allow_unicode=True)
LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}
BARE_POD = {key: value for key, value in OBJECTS[1].items() if key not in ("apiVersion", "kind")}
POD_LIST = {"apiVersion": "v1", "kind": "PodList", "items": [BARE_POD]}
POD = "apiVersion: v1\nkind: Pod\n"

SPELLINGS = {
    "BOM": YAML.encode("utf-8-sig"),
    "BOM in each of two joined files": "---\n".join(f"\ufeff{yaml.dump(x)}" for x in OBJECTS),
    "CRLF": YAML.replace("\n", "\r\n"),
    "UTF-16": YAML.encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + YAML.encode("utf-16-be"),
    "comments and empty documents": f"# Top\n---\n---\n# Nothing\n---\n{YAML}...\n---\n",
    "nulls": YAML.replace("labels: {}", "labels:\n  creationTimestamp: null"),
    "List": yaml.dump(LIST),
    "JSON List": json.dumps(LIST, indent="\t"),
    "JSON List in UTF-16": json.dumps(LIST).encode("utf-16"),
    "JSON objects in a row": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
    "typed list": yaml.dump_all([OBJECTS[0], POD_LIST]),
    "bare numbers": YAML.replace("gpu: '1'", "gpu: 1"),
    **{
        f"the text {text}": YAML.replace("café", text)
        for text in ("2030-01-31", "12:30", "=", "<<", "0x" + "f" * 40)
    },
}


@pytest.mark.parametrize("data", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_result(simulate, data):
    assert simulate(data if isinstance(data, bytes) else data.encode()) == simulate(OBJECTS)


def test_files_and_folders_add_up_and_hidden_or_foreign_files_do_not_count(muster, tmp_path):
    files = {
        "jobs/a.yaml": json.dumps(pod("a")),
        "jobs/deep/b.JSON": json.dumps(pod("b")),
        "jobs/.git/c.yaml": "[",
        "jobs/README.md": "[",
        "nodes.txt": json.dumps(node("n1")),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    result = muster("simulate", "-f", "jobs", "nodes.txt", "-f", tmp_path / "jobs/a.yaml")
    assert result.stdout.endswith("2 of 2 pods bound; nodes: 1\n")


def test_a_file_that_a_failed_export_left_empty_is_mentioned(muster, tmp_path):
    (tmp_path / "pods.yaml").touch()
    result = muster("simulate", "-f", "pods.yaml", "-f", "-", stdin=YAML.encode())
    assert (result.returncode, result.stderr) == (0, "muster: there are no objects in pods.yaml\n")


def aliases(levels):
    lines = (f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 10)}]" for n in range(1, levels))
    return "\n".join(["k0: &k0 x", *lines])


BAD_MANIFESTS = [
    ("a: [1\nb: 2", "line 2"),
    ("a:\n\tb: 1", r"line 2: found character that cannot start any token, in '\tb: 1'"),
    ('{"kind": "Pod", "metadata": {', "line"),
    (b"a: b\nc: caf\xe9", "line 2 is not UTF-8"),
    ("a: \x00", "character"),
    ("NAME READY STATUS", "lacks the apiVersion and kind"),
    (POD + POD, "line 3: the key 'apiVersion' appears twice"),
    ("a: !!bool perhaps", "tag"),
    ("a: !!python/name:os.getcwd ''", "line 1"),
    ("[" * 5000, "nest"),
    ("&a [*a]", "nested more than"),
    (aliases(12), "aliases expand"),
    (POD, "no metadata.name"),
    (POD + "metadata: p", "metadata of a Pod is not a mapping"),
    (POD + "metadata: {name: p}", "Pod 'p': Object missing required field `spec`"),
    (pod("p", annotations={"muster.dev/min-member": 2}), "put it in quotes"),
    (pod("p", metadata={"creationTimestamp": "today"}), "creationTimestamp 'today'"),
    (pod("p", priorityClassName="gold"), "PriorityClass 'gold'"),
    (pod("p", containers="main"), "spec.containers"),
    (pod("\ud800"), ""),
    (node("n1", memory="lots"), "Node 'n1': 'lots'"),
    ([pod("p"), pod("p", gpus=1)], "differs from an object of the same name"),
    ("{apiVersion: batch/v1, kind: Job, metadata: {name: j}}", "no spec.template"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_MANIFESTS, ids=lambda value: ascii(value)[:30])
def test_a_bad_manifest_is_one_line_with_its_file_and_the_cause(muster, tmp_path, content, cause):
    data = content if isinstance(content, str | bytes) else json.dumps(content)
    (tmp_path / "bad.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    line = complaint(muster("simulate", "-f", "bad.yaml"))
    assert line.startswith("muster: bad.yaml: ")
    assert cause in line


@pytest.mark.parametrize(
    ("path", "cause"),
    [("gone.yaml", "No such file"), (".", "has no .yaml"), ("x" * 300, "too long")],
    ids=["missing", "empty", "impossible"],
)
def test_a_bad_path_is_one_line(muster, path, cause):
    assert cause in complaint(muster("simulate", "-f", path))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("action: allocate", "unknown field `action`"),
        ("actions: alocate", "unknown action 'alocate'"),
        ("actions: [allocate]", "$.actions"),
        ("- allocate", "Expected `object`"),
        ("actions: allocate\n---\ntiers: []", "one document"),
        ("tiers: [{plugins: [{name: binpack}]}]", "unknown plugin 'binpack'"),
        ("tiers: [{plugins: [{name: packing, arguments: {x: 1}}]}]", "packing"),
        ("configurations: [{name: allocate, arguments: {searchBudget: -1}}]", "searchBudget"),
        ("configurations: [{name: allocate, arguments: {maxHoldTime: long}}]", "'long'"),
    ],
)
@pytest.mark.parametrize("command", [("simulate", "-f", "-"), ("run",)], ids=["simulate", "run"])
def test_a_bad_config_is_one_line(muster, tmp_path, command, text, cause):
    (tmp_path / "config.yaml").write_text(text)
    line = complaint(muster(*command, "--config", "config.yaml"))
    assert line.startswith("muster: config.yaml: ")
    assert cause in line


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--listen", "10251"), ("--probe-listen", ":99999"), ("--scheduler-name", "A B")],
)
def test_a_bad_flag_is_one_line(muster, flag, value):
    assert value in complaint(muster("run", flag, value))


@pytest.mark.parametrize("data", [b"", b"# None\n", "actions: allocate\r\n".encode("utf-16")])
def test_a_config_that_changes_nothing_keeps_the_defaults(simulate, tmp_path, data):
    (tmp_path / "config.yaml").write_bytes(data)
    assert simulate(OBJECTS, "--config", "config.yaml") == simulate(OBJECTS)
