"""A plugin's own kinds, steps and state on a draft."""

import itertools

import msgspec
import pytest
from msgspec import structs

from muster.framework import (
    Cause,
    Change,
    DraftState,
    Entry,
    Framework,
    KindAccess,
    Plugin,
    Reason,
    Step,
    WatchedKind,
    get_plugin_builder,
    register_plugin_builder,
)
from muster.framework.config import Config
from muster.kube import kinds
from muster.model.catalog import Job, Namespace
from muster.model.errors import InputError
from muster.model.steps import SelectNode
from muster.model.storage import Claim
from muster.simulator.admission import admit
from muster.simulator.manifests import Manifest
from muster.simulator.simulation import Simulation
from tests.support.core import Core
from tests.support.manifests import gang, nodes, pod

_names = (f"kinds-{number}" for number in itertools.count())


class Token(Entry, frozen=True):
    taken: int = 0


class Take(Step, frozen=True):
    count: int


def decode(raw):
    return Token(msgspec.json.decode(raw)["metadata"]["name"])


TOKEN = WatchedKind("example.com/v1", "Token", "tokens", Token, decode)


def token(name):
    return {"apiVersion": "example.com/v1", "kind": "Token", "metadata": {"name": name}}


def configured(builder):
    register_plugin_builder(name := next(_names), builder)
    return {"tiers": [{"plugins": [{"name": name}]}]}


def adding(add, **methods):
    return configured(
        type("Adding", (Plugin,), {"on_plugin_init": lambda _, fw: add(fw), **methods})
    )


def started(config):
    return Framework(Config.parse(config))


def test_a_plugin_can_tell_a_pod_why_its_optional_kind_cannot_be_read():
    def add(framework):
        def refusal(_):
            access = framework.snapshot.catalog.of(KindAccess).get("tokens.example.com")
            return Cause(Reason.REFUSED, access.problem) if access and access.problem else None

        framework.add_kind(structs.replace(TOKEN, optional=True))
        framework.add_pre_predicate_fn(refusal)
        framework.wake_on(Change.NONE)

    core = Core(*nodes(1, 1), config=adding(add))
    kind = kinds.watched(core.framework)[-1]
    core.state.apply(kind.access(None), core.now)
    core.add(pod("p", 1))
    assert "does not serve tokens.example.com" in core.cause("p").message
    core.state.apply(kind.access(False), core.now)
    core.run()
    assert "RBAC does not let Muster list and watch tokens.example.com" in core.cause("p").message
    core.state.apply(kind.access(True), core.now)
    core.run()
    assert [*core.bound] == ["p"]


def test_a_kind_raises_the_change_that_it_names():
    framework = started(adding(lambda fw: fw.add_kind(TOKEN)))
    entries = (Token, type("Subclass", (Token,), {}), Claim, Job, Namespace)
    assert list(map(framework.change_for, entries)) == [
        Change.PLUGIN_OBJECT,
        Change.PLUGIN_OBJECT,
        Change.STORAGE,
        Change.NONE,
        Change.NONE,
    ]


def test_an_object_of_a_plugins_kind_wakes_the_gangs_that_the_plugin_refused():
    def add(framework):
        def refuse(pod):
            lacks = pod.name == "p" and not framework.snapshot.catalog.of(Token)
            return Cause(Reason.REFUSED, "There is no token.") if lacks else None

        framework.add_kind(TOKEN)
        framework.add_pre_predicate_fn(refuse)
        framework.wake_on(Change.PLUGIN_OBJECT)

    core = Core(*nodes(1, 1), pod("p"), pod("too-big", 2), config=adding(add))
    core.tried.clear()
    core.add(token("a"))
    assert (core.bound, core.tried) == ({"p": "n1"}, ["p"])


def recurse(raw):
    return recurse(raw)


@pytest.mark.parametrize(
    ("decoder", "complaint"),
    [
        (lambda raw: 1 / 0, "Plugin kinds-.* failed: ZeroDivisionError"),
        (lambda raw: exit(1), "Plugin kinds-.* failed: SystemExit"),
        (recurse, "Plugin kinds-.* failed: RecursionError"),
        (lambda raw: Entry("a"), "Plugin kinds-.* expected Token"),
        (lambda raw: Token(["a"]), "Plugin kinds-.* with a string key"),
        (lambda raw: msgspec.json.decode(raw, type=int), "^Expected `int`"),
    ],
)
def test_a_decoder_can_only_make_its_object_unreadable(decoder, complaint):
    framework = started(adding(lambda fw: fw.add_kind(structs.replace(TOKEN, decode=decoder))))
    with pytest.raises(InputError, match=complaint):
        kinds.watched(framework)[-1].updated(b"{}")


@pytest.mark.parametrize(
    ("add", "complaint"),
    [
        (lambda fw: fw.add_kind(structs.replace(TOKEN, entry=Job)), "own subclass of Entry"),
        (lambda fw: fw.add_kind(structs.replace(TOKEN, entry=Claim)), "volumes keeps"),
        (lambda fw: fw.add_kind(structs.replace(TOKEN, change="all")), "must be a Change"),
        (
            lambda fw: fw.add_kind(WatchedKind("v1", "Pod", "pods", Token, decode)),
            "watched already",
        ),
        (
            lambda fw: fw.add_step(SelectNode, list, undo=None, simulate=None),
            "volumes has registered",
        ),
        (lambda fw: fw.add_step(Step, list, undo=None, simulate=None), "subclass of Step"),
        (lambda fw: fw.add_step(Take, list, simulate=None), "undo"),
        (lambda fw: fw.wake_on("nodes"), "Change"),
    ],
)
def test_a_wrong_registration_stops_the_start_and_names_the_plugin(add, complaint):
    with pytest.raises(InputError, match=f"cannot start plugin kinds-.*{complaint}"):
        kinds.watched(started(adding(add)))


@pytest.mark.parametrize("wrapped", ["volumes", "cards"])
def test_a_built_in_plugin_can_run_again_under_another_name(wrapped):
    assert Core(*nodes(1, 1), pod("p"), config=configured(get_plugin_builder(wrapped))).bound


def test_the_simulator_undoes_the_steps_of_an_abandoned_plan():
    seen = []

    def take(step, catalog):
        seen.append(catalog.of(Token)["a"].taken + step.count)
        return [Token("a", seen[-1])]

    def refuse_once(context, catalog):
        return Cause(Reason.ERROR, "Not this time.") if seen == [1] else None

    def add(framework):
        framework.add_kind(TOKEN)
        framework.add_step(Take, lambda _: (), undo=lambda step: Take(-step.count), simulate=take)
        framework.add_pre_bind_fn(refuse_once)

    def extend(self, state, context):
        context.steps.append(Take(1))  # Equal steps are carried out once.
        context.extensions[config["tiers"][0]["plugins"][0]["name"]] = True

    framework = started(config := adding(add, setup_bind_context_extension=extend))
    manifests = [Manifest("test", each) for each in (*nodes(1, 2), token("a"), *gang("g", [1, 1]))]
    fates = Simulation(framework, ["muster"]).run(admit(manifests, (), framework).events)
    assert ([fate.node for fate in fates], seen) == (["n1", "n1"], [1, 0, 1])


def test_draft_state_follows_each_draft_and_reuses_their_common_history():
    calls, contexts = [], []

    def place(value, pod, row):
        calls.append(pod.name)
        return (*value, (pod.name, row))

    config = adding(lambda _: None, on_cycle_start=lambda _, fw: contexts.append(fw.context))
    Core(*nodes(2, 1), *gang("g", [2, 2]), config=config)
    empty, (a, b) = contexts[0].snapshot, contexts[0].demands[0].pods
    state, one = DraftState((), place), empty.with_pod(a, 0)
    assert state.of(one.with_pod(b, 0)) == (("g-0", 0), ("g-1", 0))
    assert state.of(one.with_pod(b, 1)) == (("g-0", 0), ("g-1", 1))
    assert (state.of(one), calls) == ((("g-0", 0),), ["g-0", "g-1", "g-1"])
    assert (state.of(empty.with_pod(b, 1)), state.of(empty)) == ((("g-1", 1),), ())
