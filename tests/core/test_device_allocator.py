"""The allocator on one node: what it chooses, what it writes, and why it refuses."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from muster_plugins.devices.allocator import shortage
from muster_plugins.devices.entries import Taken
from muster_plugins.devices.needs import Shortage
from muster_plugins.devices.search import Search
from tests.support.allocation import allocated, inventory_of, needs_for, results_of
from tests.support.manifests import node
from tests.support.resource_api import (
    DRIVER,
    device,
    device_class,
    opaque,
    resource_claim,
    resource_slice,
    taint_rule,
    wanted,
)

A = f"device.attributes['{DRIVER}']"
NUMA = f"{DRIVER}/numa"
HOT = {"key": "example.com/hot", "effect": "NoSchedule"}
claim = partial(resource_claim, "c")
on_n1 = partial(resource_slice, "n1")


def cards(*numa, **options):
    return [device(f"gpu-{n}", numa=value, **options) for n, value in enumerate(numa)]


def mig(count, places=4):
    """Cards that can each be had whole, in halves or in single places."""
    parts = {"whole": range(places), "low": range(places // 2), "high": range(places // 2, places)}
    parts |= {f"p{n}": [n] for n in range(places)}
    devices = [
        device(f"{card}-{name}", counters={card: {f"p{n}": 1 for n in used}}, size=len(used))
        for card in "abcdefgh"[:count]
        for name, used in parts.items()
    ]
    counters = {card: {f"p{n}": 1 for n in range(places)} for card in "abcdefgh"[:count]}
    return on_n1(devices, counters=counters)


def shareable(name="gpu-0", counters=None, **policy):
    memory = {"value": "80Gi"} | ({"requestPolicy": policy} if policy else {})
    fields = {"allowMultipleAllocations": True}
    return device(name, capacity={"memory": memory}, counters=counters, fields=fields)


def part(memory, count=1):
    return wanted(count, capacity={"requests": {"memory": memory}})


def holder(*names, **fields):
    results = [{"request": "a", "driver": DRIVER, "pool": "n1", "device": each} for each in names]
    devices = {"results": [each | fields for each in results]}
    return resource_claim("holder") | {"status": {"allocation": {"devices": devices}}}


def outcome(claims, slices, *residents, **options):
    """The devices' names, or the text of the refusal."""
    claims = claims if isinstance(claims, list) else [claims]
    slices = slices if isinstance(slices, list) else [slices]
    found = allocated(claims, slices, residents=residents, **options)
    if isinstance(found, Shortage):
        return found.text
    return " ".join(result["device"] for each in found for result in results_of(each))


def terms(key, value):
    expression = {"key": key, "operator": "In", "values": [value]}
    return {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}


MATCH = {"constraints": [{"matchAttribute": NUMA}]}
DISTINCT = {"constraints": [{"distinctAttribute": NUMA}]}
SHARE = {"shareID": "1", "consumedCapacity": {"memory": "60Gi"}}
NEEDS_1, NEEDS_2 = "request a needs 1 device, and", "request a needs 2 devices, and"

CHOICES = {
    "no requests": ((claim(), on_n1([])), ""),
    "free devices": ((claim(wanted(2)), on_n1(cards(0, 0, 0)), holder("gpu-0")), "gpu-1 gpu-2"),
    "all": ((claim(wanted("All", f"{A}.numa == 1")), on_n1(cards(1, 0, 1))), "gpu-0 gpu-2"),
    "admin access has what is taken": (
        (claim(wanted("All", adminAccess=True)), on_n1(cards(0, 0)), holder("gpu-0")),
        "gpu-0 gpu-1",
    ),
    "admin access takes nothing": (
        (claim(wanted()), on_n1(cards(0)), holder("gpu-0", adminAccess=True)),
        "gpu-0",
    ),
    "a dead end is left": (
        ([claim(wanted()), claim(wanted(1, f"{A}.numa == 0"))], on_n1(cards(0, 1))),
        "gpu-1 gpu-0",
    ),
    "the tightest group": ((claim(wanted(2), **MATCH), on_n1(cards(0, 0, 0, 1, 1))), "gpu-3 gpu-4"),
    "distinct": ((claim(wanted(2), **DISTINCT), on_n1(cards(0, 0, 1))), "gpu-0 gpu-2"),
    "a card that is cut already": ((claim(wanted()), mig(2), holder("b-p0")), "b-p1"),
    "parts of one card": ((claim(wanted(3, f"{A}.size == 1")), mig(2)), "a-p0 a-p1 a-p2"),
    "a part keeps a half free": (
        (claim(wanted(1, f"{A}.size == 1")), mig(1), holder("a-p3")),
        "a-p2",
    ),
    "a device that is shared already": (
        (claim(part("10Gi")), on_n1([shareable(), shareable("gpu-1")]), holder("gpu-1", **SHARE)),
        "gpu-1",
    ),
    "shares of different devices first": (
        (claim(part("10Gi", 3)), on_n1([shareable(), shareable("gpu-1")])),
        "gpu-0 gpu-1 gpu-0",
    ),
    "shares consume counters once": (
        (
            claim(part("10Gi"), part("10Gi")),
            on_n1([shareable(counters={"card": {"n": 1}})], counters={"card": {"n": 1}}),
        ),
        "gpu-0 gpu-0",
    ),
    "counters in another slice": (
        (
            claim(wanted()),
            [
                on_n1(cards(0, counters={"card": {"n": 1}}), pool={"resourceSliceCount": 2}),
                resource_slice(
                    "more",
                    [],
                    nodeName="n1",
                    pool={"name": "n1", "resourceSliceCount": 2},
                    counters={"card": {"n": 1}},
                ),
            ],
        ),
        "gpu-0",
    ),
    "a taint with no effect": (
        (claim(wanted()), on_n1(cards(0, fields={"taints": [HOT | {"effect": "None"}]}))),
        "gpu-0",
    ),
    "only the device with an unknown field is skipped": (
        (claim(wanted()), on_n1([device("new", fields={"future": 1}), *cards(0)])),
        "gpu-0",
    ),
    "a holder that Muster cannot read keeps its devices": (
        (claim(wanted()), on_n1(cards(0, 0)), holder("gpu-0") | {"spec": {"devices": 7}}),
        "gpu-1",
    ),
}

REFUSALS = {
    "class": ((claim(wanted(2)), on_n1(cards(0))), f"{NEEDS_2} class gpu leaves 1"),
    "selector": (
        (claim(wanted(2, "true", f"{A}.numa == 1")), on_n1(cards(0, 1))),
        f'{NEEDS_2} selector "{A}.numa == 1" leaves 1',
    ),
    "taken": (
        (claim(wanted("All")), on_n1(cards(0, 0)), holder("gpu-0")),
        f"{NEEDS_2} use by other claims leaves 1",
    ),
    "all of none": ((claim(wanted("All")), on_n1([])), f"{NEEDS_1} class gpu leaves 0"),
    "match": (
        (claim(wanted(2), **MATCH), on_n1(cards(1, True, "1"))),
        f"{NEEDS_2} matchAttribute {NUMA} leaves 1",
    ),
    "distinct": (
        (claim(wanted(2), **DISTINCT), on_n1(cards(0, 0))),
        f"{NEEDS_2} distinctAttribute {NUMA} leaves 1",
    ),
    "match across requests": (
        (claim(wanted(), wanted(), **MATCH), on_n1(cards(0, 1))),
        f"no set of free devices satisfies matchAttribute {NUMA}",
    ),
    "rivals": (
        (claim(wanted(2), wanted()), on_n1(cards(0, 1))),
        "requests a, b need 3 devices together, and can have 2",
    ),
    "every alternative": (
        (claim([wanted(2), wanted(1, "false")]), on_n1(cards(0))),
        "request a/x0 needs 2 devices, and class gpu leaves 1; "
        "request a/x1 needs 1 device, and selector 'false' leaves 0",
    ),
    "counters": (
        (claim(wanted(1, f"{A}.size == 4")), mig(1), holder("a-p0")),
        f"{NEEDS_1} the use of shared counters leaves 0",
    ),
    "counters together": (
        (claim(wanted(5)), mig(1)),
        "too few counters or capacity are left for request a",
    ),
    "counters that another node's device consumes": (
        (
            claim(wanted()),
            on_n1(
                [device(n, counters={"s": {"n": 1}}, fields={"nodeName": n}) for n in ("n1", "n2")],
                counters={"s": {"n": 1}},
                perDeviceNodeSelection=True,
            ),
            holder("n2"),
        ),
        f"{NEEDS_1} the use of shared counters leaves 0",
    ),
    "undefined counters": (
        (claim(wanted()), on_n1(cards(0, counters={"card": {"n": 1}}))),
        "counters that counter set card does not define",
    ),
    "capacity": (
        (claim(part("81Gi")), on_n1([shareable()])),
        f"{NEEDS_1} the request for memory leaves 0",
    ),
    "consumed capacity": (
        (claim(part("21Gi")), on_n1([shareable()]), holder("gpu-0", **SHARE)),
        f"{NEEDS_1} the capacity that other claims consume leaves 0",
    ),
    "a device that is no longer shareable": (
        (claim(wanted()), on_n1(cards(0)), holder("gpu-0", **SHARE)),
        "use by other claims leaves 0",
    ),
    "taint": (
        (claim(wanted()), on_n1(cards(0, fields={"taints": [HOT]}))),
        f"{NEEDS_1} the taint example.com/hot leaves 0",
    ),
    "binding conditions": (
        (claim(wanted()), on_n1(cards(0, fields={"bindingConditions": ["Attached"]}))),
        "skipping devices with bindingConditions, which Muster does not wait for, leaves 0",
    ),
    "an unknown type of attribute": (
        (claim(wanted()), on_n1(cards({"ints": [1]}))),
        "the field 'devices.attributes.numa.ints', which Muster does not know",
    ),
    "an unknown field of a slice": ((claim(wanted()), on_n1(cards(0), future=1)), "'future'"),
    "a bad capacity": (
        (claim(wanted()), on_n1(cards(0, capacity={"memory": "lots"}))),
        "'lots' is not a quantity",
    ),
    "a duplicate": ((claim(wanted()), on_n1(cards(0) * 2)), "a pool that lists device gpu-0 twice"),
    "all of an incomplete pool": (
        (claim(wanted("All")), on_n1(cards(0), pool={"resourceSliceCount": 2})),
        "resourceSliceCount leaves 0",
    ),
    "too many for one claim": (
        (claim(wanted("All")), on_n1(cards(*range(33)))),
        "needs 33 devices, and a claim holds 32",
    ),
}


@pytest.mark.parametrize(("given", "expected"), CHOICES.values(), ids=CHOICES)
def test_choices(given, expected):
    assert outcome(*given) == expected


@pytest.mark.parametrize(("given", "expected"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(given, expected):
    assert expected in outcome(*given)


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (claim(wanted(of="none")), "DeviceClass 'none' does not exist"),
        (claim(wanted(of="new")), "DeviceClass new has the field 'future', which Muster does not"),
        (claim(wanted(future=1)), "the field 'devices.requests.exactly.future'"),
        (claim([wanted(adminAccess=True)]), "'devices.requests.firstAvailable.adminAccess'"),
        (claim(wanted() | {"selectors": [{"sql": "x"}]}), "selectors.sql"),
        (claim(wanted(), constraints=[{"sumAttribute": NUMA}]), "constraints.sumAttribute"),
        (claim(wanted(), constraints=[{}]), "either matchAttribute or distinctAttribute"),
        (claim(wanted(allocationMode="Some")), "allocationMode 'Some' is unknown"),
        (claim(wanted(-1)), "negative count"),
        (claim(wanted("two")), "Expected `int`"),
        (claim([]), "either exactly or firstAvailable"),
        (claim(part("-1Gi")), "'-1Gi' is not a quantity"),
        (claim(wanted(30), wanted(3)), "it needs 33 devices, and a claim holds 32"),
        (claim(*[[wanted()] * 8] * 17), "more than 128 device requests"),
        (claim(wanted(1, *("true" + " " * n for n in range(9000, 9004)))), "32,768 characters"),
    ],
)
def test_a_claim_that_no_node_can_have_says_why(manifest, expected):
    classes = [device_class("gpu"), device_class("new", future=1)]
    found = needs_for([claim(wanted()), manifest], classes).fault
    assert (found.claim, found.error) == (1, True)
    assert expected in found.text


def test_the_status_has_the_chosen_requests_and_their_config():
    toleration = {"key": HOT["key"], "operator": "Exists", "tolerationSeconds": 0}
    config = [opaque(n=n) | {"requests": each} for n, each in enumerate([["b/x0"], ["b"], []])]
    manifest = claim(
        wanted(adminAccess=True, tolerations=[toleration]), [wanted(9), wanted()], config=config
    )
    classes = [device_class("gpu", config=[opaque(n=None)], extendedResourceName="nvidia.com/gpu")]
    (found,) = allocated([manifest], [on_n1(cards(0, 0))], classes=classes)
    where = {"driver": DRIVER, "pool": "n1"}
    own = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    first = {"request": "a", "device": "gpu-0", "adminAccess": True, "tolerations": [toleration]}
    assert found["status"]["allocation"] == {
        "devices": {
            "results": [where | first, where | {"request": "b/x1", "device": "gpu-1"}],
            "config": [
                {"source": "FromClass", "requests": ["a", "b/x1"], **opaque(n=None)},
                {"source": "FromClaim", "requests": ["b"], **opaque(n=1)},
                {"source": "FromClaim", **opaque(n=2)},
            ],
        },
        "nodeSelector": {"nodeSelectorTerms": [own]},
    }


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ([{"allNodes": True}], []),
        ([{"allNodes": True}, {"nodeSelector": terms("rack", "r")}], ["rack"]),
        ([{"nodeSelector": terms(k, k[0])} for k in ("rack", "zone", "rack")], ["rack", "zone"]),
        ([{"nodeSelector": terms("rack", "r")}, {"nodeName": "n1"}], ["metadata.name"]),
        ([{"allNodes": True, "bindsToNode": True}], ["metadata.name"]),
    ],
)
def test_the_node_selector_is_what_all_devices_have_in_common(where, expected):
    devices = [device(f"gpu-{n}", fields=each) for n, each in enumerate(where)]
    slices = [on_n1(devices, perDeviceNodeSelection=True)]
    on = node("n1", labels={"rack": "r", "zone": "z"})
    (found,) = allocated([claim(wanted("All"))], slices, on=on)
    selector = found["status"]["allocation"].get("nodeSelector", {"nodeSelectorTerms": [{}]})
    (term,) = selector["nodeSelectorTerms"]
    assert [each["key"] for listed in term.values() for each in listed] == expected


@pytest.mark.parametrize(
    ("policy", "asked", "expected"),
    [
        ({}, wanted(), "80Gi"),
        ({}, part("1500m"), "1500m"),
        ({"default": "8Gi"}, wanted(), "8Gi"),
        ({"validRange": {"min": "5Gi", "step": "4Gi"}}, part("1"), "5Gi"),
        ({"validRange": {"min": "5Gi", "step": "4Gi"}}, part("10Gi"), "13Gi"),
        ({"validValues": ["10Gi", "40Gi"]}, part("11Gi"), "40Gi"),
    ],
)
def test_a_share_is_rounded_up_by_the_policy(policy, asked, expected):
    (found,) = allocated([claim(asked)], [on_n1([shareable(**policy)])])
    assert results_of(found)[0]["consumedCapacity"] == {"memory": expected}


def test_each_share_has_its_own_id_and_counts_once():
    slices = [on_n1([shareable()])]
    first = allocated([resource_claim(n, part("10Gi"), part("10Gi")) for n in "cd"], slices)
    assert len({each["shareID"] for found in first for each in results_of(found)}) == 4
    assert outcome(claim(part("40Gi")), slices, *first, *first) == "gpu-0"
    assert "capacity" in outcome(claim(part("41Gi")), slices, *first)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, "gpu-0"),
        ({}, f"{NEEDS_1} the taint example.com/hot leaves 0"),
        ({"driver": DRIVER, "pool": "n1", "device": "gpu-0"}, "gpu-1"),
        ({"pool": "n2"}, "gpu-0"),
        ({"deviceClassName": "near"}, "gpu-1"),
        ({"deviceClassName": "none"}, "gpu-0"),
        ({"selectors": [{"cel": {"expression": f"{A}.numa == 0"}}]}, "gpu-1"),
    ],
)
def test_a_taint_rule_taints_what_it_selects(selector, expected):
    classes = [device_class("gpu"), device_class("near", f"{A}.numa == 0")]
    rules = [taint_rule("r", HOT, selector)]
    assert outcome(claim(wanted()), on_n1(cards(0, 1)), classes=classes, rules=rules) == expected


def test_large_claims_need_no_long_search():
    assert len(outcome(claim(wanted(32)), mig(8, places=8)).split()) == 32
    pairs = [claim(wanted(), wanted(), **MATCH)] * 8
    assert len(outcome(pairs, on_n1(cards(*[*range(8)] * 2))).split()) == 16
    singles = claim(*[[wanted()]] * 25, [wanted(), wanted(2)])
    assert "too few free devices" in outcome(singles, on_n1(cards(*range(25))))


def test_a_hopeless_search_is_given_up():
    assert "given up" in outcome(claim(wanted(25)), mig(6))


def test_identical_nodes_share_one_search(monkeypatch):
    runs, run = [], Search.run
    monkeypatch.setattr(Search, "run", lambda search: runs.append(1) or run(search))
    needs = needs_for([claim(wanted(2, f"{A}.uuid != ''"), **MATCH)])
    for name in map(str, range(10)):
        devices = [
            device(f"gpu-{n}", uuid=f"{name}/{n}", numa=f"{name}/{n // 2}") for n in range(7)
        ]
        inventory = inventory_of([resource_slice(name, devices)], node(name))
        assert shortage(needs, inventory, Taken()) is None
    assert len(runs) == 1


@pytest.mark.parametrize(
    "other",
    [
        on_n1(cards(0, 1, model="a", capacity={"memory": 2})),
        on_n1(cards(0, 0, model="b", capacity={"memory": 2})),
        on_n1(cards(0, 0, model="a", capacity={"memory": 1})),
        on_n1(cards(0, 0, model="a", capacity={"memory": 2}, fields={"taints": [HOT]})),
        on_n1(cards(0, 0, model="a", capacity={"memory": 2}), future=1),
        on_n1(cards(0, 0, model="a", capacity={"memory": 2}), pool={"resourceSliceCount": 2}),
        on_n1(
            cards(0, 0, model="a", capacity={"memory": 2}, counters={"s": {"n": 1}}),
            counters={"s": {"n": 1}},
        ),
    ],
)
def test_a_node_that_differs_in_one_thing_has_its_own_verdict(other):
    asked = wanted("All", f"{A}.model == 'a'", capacity={"requests": {"memory": 2}})
    manifest = claim(asked, **MATCH)
    assert outcome(manifest, on_n1(cards(0, 0, model="a", capacity={"memory": 2}))) == "gpu-0 gpu-1"
    assert "gpu-0" not in outcome(manifest, other)


def test_another_thread_cannot_spend_the_allowance_of_the_schedulers_claims():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(needs_for, []).result() is not needs_for([])
    assert needs_for([]) is needs_for([])
