"""Every hook is called, caches refresh only what changed, and a broken plugin costs one cycle."""

import itertools

import numpy as np
import pytest

from muster.framework import (
    Action,
    BindContext,
    Change,
    Depends,
    Plan,
    Plugin,
    Reason,
    Scope,
    register_action,
    register_plugin_builder,
)
from muster.framework.config import Config
from muster.framework.framework import Framework
from muster.model.errors import InputError
from muster.state.effects import BindPod
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod

_names = (f"test-{number}" for number in itertools.count())


def configured(plugin, **option):
    name = next(_names)
    register_plugin_builder(name, plugin)
    return {"tiers": [{"plugins": [{"name": name, **option}]}]}


def adding(add):
    """A plugin that only calls `add(framework)`."""
    return type("Adding", (Plugin,), {"on_plugin_init": lambda _, framework: add(framework)})


def recorder(calls):
    def note(name, result=None):
        return lambda *_: (calls.append(name), result)[1]

    class Recorder(Plugin):
        on_cycle_start, on_cycle_end = note("start"), note("end")

        def on_plugin_init(self, framework):
            framework.add_gang_order_fn(note("gang order", ()))
            framework.add_pre_predicate_fn(note("pre-predicate"))
            framework.add_predicate_fn(note("predicate"))
            framework.add_node_order_fn(note("order", 0))
            framework.add_batch_node_order_fn(note("batch order", [0]))
            framework.add_node_map_fn(note("map", 0))
            framework.add_node_reduce_fn(note("reduce", [0]))
            framework.add_pre_bind_fn(note("pre-bind"))
            self.name = list(framework.plugins)[-1]

        def setup_bind_context_extension(self, state, context):
            calls.append("bind context")
            context.extensions[self.name] = True

    return Recorder


SCORING = ["order", "batch order", "map", "reduce"]
FILTERING = ["pre-predicate", "predicate"]


@pytest.mark.parametrize(
    ("flags", "middle"),
    [
        ({}, FILTERING + SCORING),
        ({"enablePredicate": False}, SCORING),
        ({"enableNodeOrder": False}, FILTERING),
    ],
)
def test_hooks_are_called_in_order(flags, middle):
    calls = []
    Core(*nodes(1, 1), pod("p"), config=configured(recorder(calls), **flags))
    assert calls == ["gang order", "start", *middle, "bind context", "end", "pre-bind"]


def test_scores_are_summed_after_reduction():
    def add(framework):
        framework.add_node_order_fn(lambda _, row: {"n1": 10, "n2": 6, "n3": 0}[row.node.name])
        framework.add_node_map_fn(lambda _, row: {"n1": 0, "n2": 700, "n3": 900}[row.node.name])
        framework.add_node_reduce_fn(lambda _, raw: raw / 100)

    assert Core(*nodes(3, 1), pod("p"), config=configured(adding(add))).bound == {"p": "n2"}


def test_cycle_state_lasts_one_cycle_and_annotations_ride_on_the_binding():
    class Counting(Plugin):
        def on_cycle_start(self, framework):
            framework.cycle_state["starts"] = framework.cycle_state.get("starts", 0) + 1

        def setup_bind_context_extension(self, state, context):
            context.annotations["example.com/starts"] = str(state["starts"])

    core = Core(*nodes(1, 1), pod("p"), pod("q"), config=configured(Counting))
    assert [bind.annotations["example.com/starts"] for bind in core.emitted(BindPod)] == ["1", "1"]


EVERY_NODE = ["n1", "n2", "n3", "n4"]


@pytest.mark.parametrize(
    ("depends", "after_a_bind", "after_a_label"),
    [
        (lambda _: Depends(Scope.NODE), [], ["n4"]),
        (lambda _: Depends(Scope.ROW), ["n1"], ["n1", "n4"]),
        (lambda _: Depends(Scope.DOMAIN, domain="rack"), ["n1", "n2"], EVERY_NODE),
        (lambda _: Depends(Scope.CLUSTER), EVERY_NODE, EVERY_NODE),
        (lambda pod: Depends(Scope.NODE, key=pod.name), EVERY_NODE, EVERY_NODE),
        (lambda pod: Depends(Scope.NODE, epoch=pod.name == "c"), [], EVERY_NODE),
        (lambda _: None, [], []),
        (None, EVERY_NODE, EVERY_NODE),
    ],
)
def test_only_what_a_hook_depends_on_is_refreshed(depends, after_a_bind, after_a_label):
    asked = []
    add = lambda fw: fw.add_predicate_fn(lambda _, row: asked.append(row.node.name), depends)  # noqa: E731
    racks = [node(name, labels={"rack": f"r{at // 2}"}) for at, name in enumerate(EVERY_NODE)]
    core = Core(*racks, pod("a"), config=configured(adding(add)))
    asked.clear()
    core.add(pod("b"))
    assert asked == after_a_bind
    asked.clear()
    core.patch("Node", "n4", {"metadata": {"labels": {"x": "y"}}})
    core.add(pod("c"))
    assert asked == after_a_label


@pytest.mark.parametrize("hinted", [False, True])
def test_a_plugin_without_hints_is_asked_again_after_a_back_off(hinted):
    verdicts = ["closed"]

    def add(framework):
        framework.add_predicate_fn(lambda *_: verdicts[0])
        if hinted:
            framework.wake_on(Change.NODE_LABELS)

    core = Core(*nodes(1, 1), pod("p"), config=configured(adding(add)))
    assert core.cause("p").message == "0/1 nodes are available: 1 closed."
    verdicts[0] = None
    core.wait(10)
    assert bool(core.bound) is not hinted


def failing_for(name, result):
    def hook(subject, *_):
        if (subject.key.name if hasattr(subject, "key") else subject.name) == name:
            raise KeyError("oops")
        return result

    return hook


BREAKAGES = {
    "gang order": lambda fw: fw.add_gang_order_fn(failing_for("p", ())),
    "pre-predicate": lambda fw: fw.add_pre_predicate_fn(failing_for("p", None)),
    "predicate": lambda fw: fw.add_predicate_fn(failing_for("p", None)),
    "depends": lambda fw: fw.add_predicate_fn(lambda *_: None, failing_for("p", None)),
    "order": lambda fw: fw.add_node_order_fn(failing_for("p", 0)),
    "exit": lambda fw: fw.add_predicate_fn(lambda pod, _: exit(1) if pod.name == "p" else None),
    "a boolean verdict": lambda fw: fw.add_predicate_fn(lambda pod, _: pod.name == "p" or None),
    "too few scores": lambda fw: fw.add_batch_node_order_fn(
        lambda pod, _: np.zeros(int(pod.name != "p"))
    ),
    "an unhashable key": lambda fw: fw.add_node_order_fn(
        lambda *_: 0, lambda pod: Depends(Scope.NODE, [] if pod.name == "p" else ())
    ),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_plugin_fails_one_cycle_by_name(breakage):
    config = configured(adding(BREAKAGES[breakage]))
    core = Core(*nodes(1, 1), pod("p"), pod("q"), config=config)
    assert core.bound == {"q": "n1"}
    assert core.cause("p").reason is Reason.ERROR
    assert core.cause("p").message.startswith(
        f"Plugin {config['tiers'][0]['plugins'][0]['name']} failed"
    )


def test_actions_run_in_order_until_one_has_a_plan():
    calls = []

    class Noting(Action):
        def on_action_init(self, arguments):
            calls.append(arguments)

        def initialize(self):
            calls.append("initialize")

        def execute(self, framework, context):
            calls.append((context.demands[0].gang.name, framework.predicate_failed_fns))

        def uninitialize(self):
            calls.append("uninitialize")

    register_action("noting", Noting)
    config = {
        "actions": "allocate, noting",
        "configurations": [{"name": "noting", "arguments": {"a": 1}}],
    }
    Core(*nodes(1, 1), pod("fits", 1), pod("waits", 1), config=config)
    assert calls == [{"a": 1}, "initialize", ("waits", {"resources"}), "uninitialize"]


@pytest.mark.parametrize(
    ("places", "complaint"),
    [
        ([(0, "n1"), (1, "n1")], "node n1 has no room"),
        ([(0, "n1")], "below its quorum"),
        ([(0, "n1"), (0, "n2")], "placed twice"),
        ([(0, "n1"), (1, "n9")], "node n9 does not exist"),
    ],
)
def test_a_bad_plan_is_refused_whole_at_commit(places, complaint):
    class Careless(Action):
        def execute(self, framework, context):
            pods = context.demands[0].pods
            context.outcome = Plan(tuple(BindContext(pods[at], node) for at, node in places))

    register_action("careless", Careless)
    core = Core(*nodes(2, 1), *gang("g", [1, 1]), config={"actions": "careless"})
    assert (core.bound, core.state.views.holds()) == ({}, [])
    assert complaint in core.cause("g-0").message


@pytest.mark.parametrize("fault", ["exit", "outcome", "surrogate"])
def test_a_broken_action_fails_one_cycle_by_name(fault):
    class Broken(Action):
        def execute(self, framework, context):
            if fault != "outcome":
                raise SystemExit if fault == "exit" else ValueError("\ud800")
            context.outcome = "no"

    register_action("broken", Broken)
    core = Core(*nodes(1, 1), pod("p", 2), pod("q"), config={"actions": "allocate, broken"})
    assert core.bound == {"q": "n1"}
    assert core.cause("p").message.encode().startswith(b"Action broken failed")


def test_constraints_are_enforced_whatever_the_tiers_list():
    core = Core(*nodes(1, 1, unschedulable=True), pod("p"), config={"tiers": []})
    assert "unschedulable" in core.cause("p").message


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        ({"action": "allocate"}, "unknown field `action`"),
        ({"actions": ""}, "names no action"),
        ({"actions": "allocate, allocate"}, "lists 'allocate' 2 times"),
        ({"actions": "alocate"}, "unknown action 'alocate'; installed: allocate"),
        ({"tiers": [{"plugins": [{"name": "gang"}]}]}, "unknown plugin 'gang'"),
        (
            {"tiers": [{"plugins": [{"name": "priority", "arguments": {"x": 1}}]}]},
            "unknown field `x`",
        ),
        ({"tiers": [{"plugins": [{"name": "taints", "enablePredicate": False}]}]}, "switched off"),
        ({"configurations": [{"name": "allocate", "arguments": {"maxHoldTime": "1d"}}]}, "'1d'"),
    ],
)
def test_a_bad_config_names_its_fault(document, complaint):
    with pytest.raises(InputError, match=complaint):
        Framework(Config.parse(document))
