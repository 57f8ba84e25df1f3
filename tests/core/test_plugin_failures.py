"""Whatever a plugin or an action does wrong for one gang costs that gang alone, and is named."""

import itertools
import math

import numpy as np
import pytest
from msgspec import structs

from muster.framework import (
    Action,
    BindContext,
    Cause,
    Code,
    Depends,
    Patch,
    Plan,
    Plugin,
    Price,
    Reason,
    Refusal,
    Scope,
    Status,
    Step,
    Subset,
    get_action,
    register_action,
    register_plugin_builder,
)
from muster.framework.config import Config
from muster.framework.framework import Framework
from muster.simulator.admission import admit
from muster.simulator.manifests import Manifest
from muster.simulator.simulation import Simulation
from tests.support.manifests import gang, node, pod, slice_of, sliced_node

BAD = "bad"  # The namespace of the gang that things go wrong for.
CAUSE = Cause(Reason.REFUSED, "No.")
_names = (f"broken-{number}" for number in itertools.count())


class Known(Step, frozen=True):
    value: object = 0


class Unknown(Step, frozen=True):
    pass


def oops(*_):
    raise KeyError("oops")


def leave(*_):
    raise SystemExit


def late(*first):
    def generate(*_):
        yield from first
        oops()

    return generate


def gives(value):
    return lambda *_: value


def for_bad(fault, otherwise=None):
    """A hook that is `fault` for the bad gang, whichever way its first argument names that."""

    def hook(subject, *more):
        named = next((getattr(subject, a) for a in ("gang", "pod") if hasattr(subject, a)), subject)
        namespace = (named if hasattr(named, "namespace") else named.key).namespace
        if namespace == BAD:
            return fault(subject, *more)
        return otherwise(subject, *more) if callable(otherwise) else otherwise

    return hook


def adding(method, fault, otherwise=None, **options):
    def on_plugin_init(self, framework):
        getattr(framework, method)(for_bad(fault, otherwise), **options)

    return {"on_plugin_init": on_plugin_init}


def depending(fault):
    def on_plugin_init(self, framework):
        framework.add_predicate_fn(gives(None), for_bad(fault))

    return {"on_plugin_init": on_plugin_init}


def reducing(fault):
    def on_plugin_init(self, framework):
        framework.add_node_map_fn(gives(0))
        framework.add_node_reduce_fn(for_bad(fault, lambda _, raw: raw))

    return {"on_plugin_init": on_plugin_init}


def extending(fault):
    return {"setup_bind_context_extension": lambda self, _, context: for_bad(fault)(context)}


def setting(field, value):
    return lambda context, *_: setattr(context, field, value)


def pre_binding(fault):
    def extend(self, state, context):
        context.extensions[type(self).__name__] = True

    return adding("add_pre_bind_fn", fault) | {"setup_bind_context_extension": extend}


def stepping(write=gives([]), undo=None, simulate=None, step=Known()):  # noqa: B008
    def on_plugin_init(self, framework):
        framework.add_step(Known, write, undo=undo, simulate=simulate)

    return {"on_plugin_init": on_plugin_init} | extending(lambda each: each.steps.append(step))


def at(method, fault):
    def notified(self, framework):
        if framework.context.demands[0].gang.namespace == BAD:
            fault(framework.context)

    return {method: notified}


def admitting(method, fault, otherwise=None):
    return {method: lambda self, unit, _: for_bad(fault, otherwise)(unit)}


def nowhere_then_oops(demand, room):
    nowhere = np.zeros(len(room.nodes), np.bool_)
    yield Subset(nowhere, nowhere)
    oops()


def zeros(*arguments):
    return np.zeros(len(arguments[-1]))


PLUGINS = {
    "gang order raises": adding("add_gang_order_fn", oops, ()),
    "gang order is text": adding("add_gang_order_fn", gives(("high",)), (0,)),
    "gang order raises late": adding("add_gang_order_fn", late(1), (0,)),
    "subsets raise": adding("add_node_subset_fn", oops),
    "subsets raise late": adding("add_node_subset_fn", nowhere_then_oops),
    "a subset is a list": adding("add_node_subset_fn", gives([["n1"]])),
    "pre-predicate exits": adding("add_pre_predicate_fn", leave),
    "pre-predicate gives text": adding("add_pre_predicate_fn", gives("no")),
    "a cause has no text": adding("add_pre_predicate_fn", gives(Cause(Reason.REFUSED, None))),
    "a cause is not Unicode": adding(
        "add_pre_predicate_fn", gives(Cause(Reason.REFUSED, "\ud800"))
    ),
    "predicate raises": adding("add_predicate_fn", oops),
    "masks are a list": adding("add_batch_predicate_fn", gives([True]), {}),
    "a mask is a list": adding("add_batch_predicate_fn", gives({"no": [True]}), {}),
    "depends raises": depending(oops),
    "depends gives a scope": depending(gives(Scope.NODE)),
    "depends has no scope": depending(gives(Depends("node"))),
    "a score is text": adding("add_node_order_fn", gives("high"), 0),
    "reduce raises": reducing(oops),
    "reduce gives None": reducing(gives(None)),
    "card predicate raises": adding("add_card_predicate_fn", oops, key=lambda pod: pod.namespace),
    "card order raises": adding("add_card_order_fn", oops, zeros),
    "card order is short": adding("add_card_order_fn", gives([]), zeros),
    "cycle start raises": at("on_cycle_start", oops),
    "cycle end raises": at("on_cycle_end", oops),
    "cycle end spoils the outcome": at("on_cycle_end", setting("outcome", 7)),
    "extension raises": extending(oops),
    "annotations are None": extending(setting("annotations", None)),
    "an annotation is a number": extending(setting("annotations", {"a": 1})),
    "an annotation is not Unicode": extending(setting("annotations", {"a": "\ud800"})),
    "extensions are None": extending(setting("extensions", None)),
    "steps are None": extending(setting("steps", None)),
    "the node is None": extending(setting("node", None)),
    "a step is text": stepping(step="reserve"),
    "a step is not registered": stepping(step=Unknown()),
    "a step is not hashable": stepping(step=Known([])),
    "write raises": stepping(oops),
    "write raises late": stepping(late(Patch("v1", "nodes", "n1", {}))),
    "write gives a dict": stepping(gives([{}])),
    "a patch is not JSON": stepping(gives([Patch("v1", "nodes", "n1", {"a": object()})])),
    "a patch leaves its collection": stepping(gives([Patch("v1", "nodes", "../pods", {})])),
    "undo raises": stepping(undo=oops),
    "undo is not registered": stepping(undo=gives(Unknown())),
    "simulate raises": stepping(simulate=oops),
    "simulate gives text": stepping(simulate=gives(["done"])),
    "pre-bind raises": pre_binding(oops),
    "pre-bind gives True": pre_binding(gives(True)),
    "pre-bind spoils annotations": pre_binding(setting("annotations", None)),
    "filter raises": admitting("filter", oops),
    "filter gives False": admitting("filter", gives(False)),
    "a status has no code": admitting("filter", gives(Status("no", ("No.",)))),
    "a status has no text": admitting("filter", gives(Status(Code.WAIT, (None,)))),
    "score is None": admitting("score", gives(None), 0),
    "pre-dequeue raises": admitting("pre_dequeue", oops),
}
STAGES = {"filter": "filterPlugins", "score": "scorePlugins", "pre_dequeue": "preDequeuePlugins"}


@pytest.fixture(autouse=True)
def few_retries(monkeypatch):
    """The bad gang fails for ever, and hours of its retries would show nothing more."""
    monkeypatch.setattr("muster.simulator.simulation._QUIET_SECONDS", 30)


def configured(methods):
    name = next(_names)
    register_plugin_builder(name, type(name, (Plugin,), methods))
    coordinator = {stage: [name] for method, stage in STAGES.items() if method in methods}
    return name, {"tiers": [{"plugins": [{"name": name}]}], "coordinator": coordinator}


def simulated(config, manifests):
    framework = Framework(Config.parse(config))
    objects = admit([Manifest("test", each) for each in manifests], (), framework).events
    return {each.name: each for each in Simulation(framework, ["muster"]).run(objects)}


def check_only_the_bad_gang_fails(config, culprit):
    members = gang("g", [0, 0], requests=slice_of(4), metadata={"namespace": BAD})
    others = [pod(name, requests=slice_of(4)) for name in ("before", "after")]
    fates = simulated(config, [sliced_node("n1", 4), others[0], *members, others[1]])
    assert [name for name, fate in fates.items() if fate.node] == ["before", "after"]
    assert fates["g-0"].reason.startswith("SchedulerError: ")
    assert f"{culprit} failed" in fates["g-0"].reason


@pytest.mark.parametrize("fault", PLUGINS)
def test_a_plugins_fault_costs_only_its_gang(fault):
    name, config = configured(PLUGINS[fault])
    check_only_the_bad_gang_fails(config, name)


@pytest.mark.parametrize("own_branch", [False, True])
@pytest.mark.parametrize("fault", [oops, gives(None), late(1)])
def test_a_fault_in_a_tenants_order_stops_no_gang(fault, own_branch):
    _, config = configured(adding("add_tenant_order_fn", fault, (0,), own_branch=own_branch))
    brief = {"muster.dev/simulated-runtime": "20s"}
    pods = [
        pod(f"{namespace}-{number}", gpus, annotations=brief, metadata={"namespace": namespace})
        for number, gpus in enumerate((1, 2, 2))
        for namespace in ("first", BAD, "last")
    ]
    assert all(fate.node for fate in simulated(config, [node("n1", gpus=2), *pods]).values())


@pytest.mark.parametrize("fault", [oops, gives(3), gives(Price(("a",), 0))])
def test_a_fault_in_a_price_costs_only_the_gang_that_looks_for_victims(fault):
    name, config = configured({"on_plugin_init": lambda _, fw: fw.add_victim_price_fn(fault)})
    pods = [pod("low", 1, nodeName="n1"), pod("high", 1, priority=9), pod("other")]
    fates = simulated(config, [node("n1", gpus=1), *pods])
    assert (fates["low"].reason, fates["other"].node) == (None, "n1")
    assert fates["high"].reason.startswith(f"SchedulerError: Plugin {name} failed")


def with_context(**fields):
    return lambda plan: Plan(tuple(structs.replace(each, **fields) for each in plan.placements))


OUTCOMES = {
    "placements are None": gives(Plan(None)),
    "placements are a generator": lambda plan: Plan(each for each in plan.placements),
    "a placement is a pod": lambda plan: Plan(tuple(each.pod for each in plan.placements)),
    "a pod is a name": gives(Plan((BindContext("g-0", "n1"),))),
    "a node is a list": with_context(node=["n1"]),
    "a step is not registered": with_context(steps=[Unknown()]),
    "an annotation is a number": with_context(annotations={"a": 1}),
    "a victim is a name": lambda plan: structs.replace(plan, victims=("before",)),
    "a placeholder is None": lambda plan: structs.replace(plan, placeholders=(None,)),
    "a reservation is True": lambda plan: structs.replace(plan, reservation=True),
    "the rest is a cause": lambda plan: structs.replace(plan, rest=CAUSE),
    "a cause is text": gives(Refusal("No.")),
    "wake_on is text": gives(Refusal(CAUSE, "nodes")),
    "a signature is a list": gives(Refusal(CAUSE, signature=[])),
    "a time is None": gives(Refusal(CAUSE, retry_at=None)),
    "a time is not a number": gives(Refusal(CAUSE, retry_at=math.nan)),
    "it raises after a yield": oops,
}


@pytest.mark.parametrize("fault", OUTCOMES)
def test_an_actions_fault_costs_only_its_gang(fault):
    class Spoiling(Action):
        def execute(self, framework, context):
            allocate = get_action("allocate")()
            allocate.on_action_init({})
            yield from allocate.execute(framework, context)
            yield
            if context.demands[0].gang.namespace == BAD:
                context.outcome = OUTCOMES[fault](context.outcome)

    register_action("spoiling", Spoiling)
    _, config = configured({"on_cycle_end": gives(None)})  # A bystander, which is not blamed.
    check_only_the_bad_gang_fails(config | {"actions": "spoiling"}, "Action spoiling")
