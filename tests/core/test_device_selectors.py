"""CEL selectors: what they mean, what they cost, and how often they are evaluated."""

import subprocess
import sys

import pytest

from muster.model.errors import InputError
from muster_plugins.devices.allocator import shortage
from muster_plugins.devices.cel.program import Program
from muster_plugins.devices.entries import Taken
from muster_plugins.devices.needs import Shortage
from muster_plugins.devices.selectors import Selector
from tests.support.allocation import allocated, inventory_of, needs_for, results_of
from tests.support.resource_api import DRIVER, device, resource_claim, resource_slice, wanted

A, C = f"device.attributes['{DRIVER}']", f"device.capacity['{DRIVER}']"
CARD = device(
    "gpu-0",
    capacity={"memory": "80Gi", "example.com/power": "700500m"},
    model="NVIDIA H100",
    index=3,
    healthy=True,
    cuda={"version": "9.0.0+build"},
    **{"example.com/root": "pci0"},
)


def select(expression, *devices):
    """The names of the devices that pass, or the Shortage's text if that is an error."""
    claim = resource_claim("c", wanted("All", expression))
    found = allocated([claim], [resource_slice("n1", list(devices or [CARD]))])
    if isinstance(found, Shortage):
        return found.text if found.error else []
    return [each["device"] for each in results_of(found[0])]


@pytest.mark.parametrize(
    "expression",
    [
        f"device.driver == '{DRIVER}' && !device.allowMultipleAllocations",
        f"{A}.healthy",
        f"{A}['index'] == 3 && {A}.index < 3.5 && {A}.index != '3'",
        "device.attributes['example.com'].root == 'pci0'",
        "device.attributes[device.driver].index == 3",
        "device.attributes['none.example.com'].size() == 0 && size(device.capacity.none) == 0",
        "!('none.example.com' in device.attributes) && !has(device.capacity['none'].memory)",
        "['a.example.com', 'example.com'].exists(d, 'root' in device.attributes[d])",
        "cel.bind(all, device.attributes, !has(all['none'].x) && has(all['example.com'].root))",
        f"cel.bind(g, {A}, g.index == 3 && g.?missing.orValue(7) == 7 && g[?'index'].hasValue())",
        f"{A}.?index.optMap(n, n + 1).or(optional.of(0)).value() == 4",
        f"{A}.model.lowerAscii().split(' ')[1] == 'h100' && {A}.model.matches('^NV.*0$')",
        f"{A}.model.replace(' ', '-').substring(7).trim().indexOf('100') == 1",
        f"'%s/%d'.format([{A}.model, {A}.index]) == ['NVIDIA H100', '3'].join('/')",
        "strings.quote('a') == '\"a\"' && type(device.driver) == string",
        f"{A}.filter(name, name.startsWith('h')).map(name, name + '!') == ['healthy!']",
        f"{C}.memory == quantity('81920Mi') && {C}.memory != '80Gi'",
        f"{C}.memory.isGreaterThan(quantity('9Gi')) && {C}.memory.isLessThan(quantity('0.1Ti'))",
        f"{C}.memory.sub(quantity('79Gi')).add(1).asInteger() == 1073741825",
        "cel.bind(p, device.capacity['example.com'].power, p.asApproximateFloat() == 700.5)",
        "quantity('-1').sign() == -1 && !quantity('1m').isInteger() && !isQuantity('1 G')",
        f"{A}.cuda == semver('9.0.0') && {A}.cuda != '9.0.0' && {A}.cuda.major() == 9",
        f"{A}.cuda.isLessThan(semver('10.0.0')) && {A}.cuda.compareTo(semver('9.0.0-rc.1')) == 1",
        "semver('1.0.0-rc.2').isLessThan(semver('1.0.0-rc.10'))",
        "semver('v01.2', true) == semver('1.2.0') && !isSemver('1.2') && isSemver('1.2', true)",
        f"{A}.missing == 1 || true",
    ],
)
def test_these_hold(expression):
    assert select(expression) == ["gpu-0"]
    assert select(f"!({expression})") == []


def doubled(template, start, times):
    return f"[{start}]{f'.map(x, {template})' * times}.size() == 1"


HUNDRED = str(list(range(100)))


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        (
            f"{A}.missing == 1",
            f'fails on device gpu-0 of {DRIVER}: Key not found in map : "missing"',
        ),
        ("device.attributes['none'].model == 1", 'Key not found in map : "model"'),
        (f"{A}.model", "it gives no bool"),
        (f"{A}.model > 1", "No matching overloads"),
        (f"{C}.memory > quantity('1Gi')", "No matching overloads"),
        (f"{C}.memory.compareTo(semver('1.0.0')) > 0", "expected a quantity"),
        (f"{C}.memory.isLessThan(quantity('lots'))", "'lots' is not a quantity"),
        (f"{A}.cuda.isLessThan(semver('9.0'))", "'9.0' is not a version"),
        ("device.driver ==", "cannot be used: 1:17: Syntax error"),
        ("gpu.driver == 'x'", "there is no variable 'gpu'"),
        ("url(device.driver) != null", "does not support the function 'url'"),
        ("sets.contains([1], [1])", "does not support the function 'sets.contains'"),
        ("'a'.matches(device.driver)", "a pattern that is written out"),
        ("'a'.matches('(')", "no regular expression"),
        (r"'a'.matches(r'\pL{900}')", "too large"),
        ("size()", "size"),
        ("(" * 500 + "true" + ")" * 500, "recursion limit"),
        ("true" + " " * 10_240, "more than 10,240 characters"),
        (f"{HUNDRED}.all(a, {HUNDRED}.all(b, {HUNDRED}.all(c, true)))", "100,000 steps"),
        (doubled("x + x + x + x", "'aaaaaaaa'", 14), "100,000 steps"),
        (doubled("x.replace('a', x)", "'aaaaaaaa'", 6), "100,000 steps"),
        (doubled("[x, x, x, x]", "1", 14), "100,000 steps"),
        (doubled("{x: x, 1: x, 2: x}", "1", 14), "100,000 steps"),
        (doubled("'%s%s%s%s'.format([x, x, x, x])", "'a'", 14), "100,000 steps"),
    ],
    ids=lambda each: each[:40],
)
def test_these_fail_the_pod_and_say_why(expression, complaint):
    assert complaint in select(expression)


@pytest.mark.parametrize(
    "expression",
    [
        f"{A}.mark == 1",
        f"{A}.?mark.orValue(0) == 1",
        f"{A}['ma' + 'rk'] == 1",
        "cel.bind(d, device, d.attributes[d.driver].mark == 1)",
        f"cel.bind(device, {A}, device.mark == 1)",
        f"[{A}][0].mark == 1",
        f"(true ? {A} : {{}}).mark == 1",
        f"{A} == {{'mark': 1}}",
        f"{A}.exists(name, {A}[name] == 1)",
        f"device.?attributes[?'{DRIVER}'].mark.orValue(0) == 1",
        f"dyn(device).attributes['{DRIVER}'].mark == 1",
    ],
)
def test_a_verdict_is_not_reused_for_a_device_that_differs_in_what_is_read(expression):
    devices = [device(f"gpu-{n}", mark=mark) for n, mark in enumerate([0, 1, True, "1", 1])]
    assert select(expression, *devices) == ["gpu-1", "gpu-4"]


def fleet(count):
    for number in range(count):
        cards = [device(f"gpu-{n}", uuid=f"{number}/{n}", model=f"m{n % 2}") for n in range(8)]
        yield inventory_of([resource_slice("n1", cards)])


@pytest.mark.parametrize(("read", "evaluations"), [("model", 2), ("uuid", 160)])
def test_an_expression_is_evaluated_once_for_each_value_that_it_reads(
    read, evaluations, monkeypatch
):
    calls, evaluate = [], Program.evaluate
    monkeypatch.setattr(Program, "evaluate", lambda *given: calls.append(1) or evaluate(*given))
    claim = resource_claim("c", wanted(1, f"{A}.{read} != 'counted'"))
    for inventory in list(fleet(20)) * 3:
        assert shortage(needs_for([claim]), inventory, Taken()) is None
    assert len(calls) == evaluations


def test_what_a_pod_costs_over_all_devices_is_bounded():
    costly = f"{HUNDRED}.exists(a, {HUNDRED[:190]}0].exists(b, {A}.%s != ''))"
    nodes = list(fleet(20))
    needs = needs_for([resource_claim("c", wanted(1, costly % "uuid"))])
    found = [shortage(needs, each, Taken()) for each in nodes]
    assert found[0] is None
    assert found[-1].error
    assert "2,000,000 selector steps over all devices" in found[-1].text

    needs = needs_for([resource_claim("c", wanted(1, costly % "model"))])
    assert not any(shortage(needs, each, Taken()) for each in nodes)


def test_an_error_on_a_device_that_is_not_looked_at_fails_nothing():
    slices = [resource_slice("n1", [device("gpu-0", model="a"), device("nic-0")])]
    guarded = wanted(1, f"has({A}.model)", f"{A}.model == 'a'")
    assert allocated([resource_claim("c", guarded)], slices)[0]
    unguarded = wanted(1, f"{A}.model == 'a'")
    assert allocated([resource_claim("c", [guarded, unguarded])], slices)[0]
    assert allocated([resource_claim("c", [unguarded, guarded])], slices).error


def test_without_the_cel_package_a_selector_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, Program.__module__, None)
    with pytest.raises(InputError, match="CEL needs the package cel-expr-python"):
        Selector("true")


def test_cel_is_not_loaded_with_the_plugin():
    modules = "muster_plugins.devices.allocator, muster_plugins.devices.decoders"
    code = f"import sys, {modules}; sys.exit('cel_expr_python' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
