"""Lists, watch events and network chunks, turned into changes."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.kube import changes
from muster.kube.changes import Inventory, LineBuffer, Removed, Updated


def raw(name, uid="1", version="1", namespace="team"):
    metadata = {"namespace": namespace, "name": name, "uid": uid, "resourceVersion": version}
    return msgspec.Raw(msgspec.json.encode({"metadata": metadata}))


def relist(inventory, *pages):
    inventory.begin_list()
    return [change for page in pages for change in inventory.listed(page)] + inventory.end_list()


@pytest.fixture
def inventory():
    inventory = Inventory()
    relist(inventory, [raw("a")])
    return inventory


A_REMOVED = Removed("team", "a", "1")


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        pytest.param([[raw("a")]], [], id="unchanged"),
        pytest.param([[], [raw("a")]], [], id="on a later page"),
        pytest.param([[raw("a", version="2")]], [Updated(raw("a", version="2"))], id="changed"),
        pytest.param([[]], [A_REMOVED], id="gone"),
        pytest.param([[raw("a", uid="2")]], [A_REMOVED, Updated(raw("a", uid="2"))], id="reborn"),
        pytest.param(
            [[raw("a"), raw("a", namespace="x")]], [Updated(raw("a", namespace="x"))], id="namesake"
        ),
    ],
)
def test_a_list_reports_the_difference(inventory, pages, expected):
    assert relist(inventory, *pages) == expected
    assert relist(inventory, *pages) == []


@pytest.mark.parametrize(
    ("event_type", "item", "expected"),
    [
        ("ADDED", raw("b", version="7"), [Updated(raw("b", version="7"))]),
        ("MODIFIED", raw("a", version="7"), [Updated(raw("a", version="7"))]),
        ("DELETED", raw("a", version="7"), [A_REMOVED]),
        ("DELETED", raw("unknown", version="7"), []),
        ("BOOKMARK", msgspec.Raw(b'{"metadata": {"resourceVersion": "7"}}'), []),
    ],
)
def test_every_event_moves_the_version(inventory, event_type, item, expected):
    assert inventory.watched(event_type, item) == (expected, "7")


def test_an_abandoned_list_is_corrected_by_the_next(inventory):
    inventory.begin_list()
    inventory.listed([raw("b")])

    assert relist(inventory, [raw("a")]) == [Removed("team", "b", "1")]


def test_a_bad_page_records_nothing(inventory):
    with pytest.raises(msgspec.ValidationError):
        inventory.listed([raw("b"), msgspec.Raw(b"{}")])

    assert relist(inventory, [raw("a"), raw("b")]) == [Updated(raw("b"))]


@pytest.mark.parametrize("header", [{}, {"kind": "Pod", "apiVersion": "v1"}], ids=["item", "event"])
@pytest.mark.parametrize(
    ("start", "scans"),
    [
        ({"name": "a.b-1", "namespace": "team"}, 0),
        ({"name": "a"}, 1),
        ({"name": "a-x", "generateName": "a-", "namespace": "team"}, 0),
        ({"name": 'a","namespace":"b', "namespace": "team"}, 1),
        ({"name": "é", "namespace": "team"}, 1),
        ({"annotations": {"name": "b", "uid": "2", "resourceVersion": "3"}, "name": "a"}, 1),
    ],
)
def test_an_object_in_the_servers_own_form_is_not_scanned(monkeypatch, header, start, scans):
    decode, scanned = changes._decode_object, []
    monkeypatch.setattr(changes, "_decode_object", lambda raw: scanned.append(raw) or decode(raw))
    metadata = start | {"uid": "u-1", "resourceVersion": "7"}
    item = msgspec.Raw(msgspec.json.encode(header | {"metadata": metadata, "spec": {}}))
    inventory = Inventory()

    assert inventory.watched("ADDED", item) == ([Updated(item)], "7")
    assert len(scanned) == scans
    assert relist(inventory) == [Removed(start.get("namespace", ""), start["name"], "u-1")]


@given(st.lists(st.text("ab\n").map(str.encode)))
def test_lines_do_not_depend_on_where_chunks_end(chunks):
    buffer = LineBuffer()

    lines = [line for chunk in chunks for line in buffer.feed(chunk)]

    assert lines == [each + b"\n" for each in b"".join(chunks).rpartition(b"\n")[0].split()]
