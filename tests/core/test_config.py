"""The `plugins` key changes one plugin and keeps the rest, and missing policies are noticed."""

import msgspec
import pytest

from muster.framework import Framework, Plugin, Price, register_plugin_builder
from muster.framework.config import Config
from muster.model.errors import InputError
from tests.support.core import Core
from tests.support.manifests import gang, nodes

OFF = {"enabled": False}
DEFAULTS = [option.name for option in Config().plugins]


def options(**document):
    return {option.name: option for option in Config.parse(document).plugins}


def test_tuning_one_plugin_keeps_the_others_and_their_order():
    config = {"plugins": {"packing": {"arguments": {"strategy": "spread"}}, "cards": {}}}
    core = Core(*nodes(3, 8), *gang("g", [1, 1, 1]), config=config)
    assert sorted(core.bound.values()) == ["n1", "n2", "n3"]
    assert list(core.framework.plugins) == DEFAULTS


def test_an_override_changes_only_the_settings_that_it_states():
    listed = {"name": "x", "arguments": {"a": 1, "b": 2}, "enableNodeOrder": False}
    override = {"arguments": {"b": 3}, "enablePredicate": False}
    x = options(tiers=[{"plugins": [listed]}], plugins={"x": override})["x"]
    assert (x.arguments, x.enable_node_order, x.enable_predicate) == (
        {"a": 1, "b": 3},
        False,
        False,
    )


def test_added_plugins_follow_the_tiers_in_the_order_written():
    names = list(options(plugins={"z": {}, "a": {}}))
    assert names[names.index("packing") :][:3] == ["packing", "z", "a"]


@pytest.mark.parametrize("name", ["packing", "fairshare", "victims", "priority", "resourcequota"])
def test_a_plugin_is_switched_off_in_the_tiers_and_in_the_coordinator(name):
    framework = Framework(Config.parse({"plugins": {name: OFF}}))
    assert list(framework.plugins) == [each for each in DEFAULTS if each != name]


def test_tiers_still_replace_the_default_plugins():
    assert "fairshare" not in options(tiers=[], plugins={"packing": {}})


@pytest.mark.parametrize(
    ("plugins", "complaint"),
    [
        ({"taints": OFF}, "'taints' cannot be switched off"),
        ({"taints": {"enablePredicate": False}}, "cannot be switched off"),
        ({"quota": OFF}, "'quota' cannot be switched off"),
        ({"pakcing": OFF}, "switches off 'pakcing', which does not run"),
        ({"pakcing": {}}, "unknown plugin 'pakcing'"),
        ({"packing": {"strategy": "spread"}}, "unknown field `strategy`"),
        ({"packing": {"arguments": {"x": 1}}}, "unknown field `x`"),
        ([{"name": "packing"}], r"Expected `object`, got `array` - at `\$.plugins`"),
    ],
)
def test_a_bad_override_names_its_fault(plugins, complaint):
    with pytest.raises(InputError, match=complaint):
        Framework(Config.parse({"plugins": plugins}))


def test_the_published_form_has_only_the_keys_that_the_first_release_reads():
    config = Config.parse({"plugins": {"priority": OFF, "cards": {"enableNodeOrder": False}}})
    published = msgspec.to_builtins(config)
    assert published.keys() == {"actions", "tiers", "configurations", "coordinator"}
    keys = {key for tier in published["tiers"] for each in tier["plugins"] for key in each}
    assert keys == {"name", "arguments", "enablePredicate", "enableNodeOrder"}
    assert Config.parse(published) == config


class OwnPolicies(Plugin):
    def on_plugin_init(self, framework):
        framework.add_victim_price_fn(lambda victim, accounts: Price((), 1))
        framework.add_tenant_order_fn(lambda tenant, priority, accounts: (0,))


@pytest.mark.parametrize(
    ("document", "missing"),
    [
        ({}, ()),
        ({"tiers": []}, ("victims", "fairshare")),
        ({"tiers": [], "actions": "allocate, reserve"}, ("fairshare",)),
        ({"plugins": {"victims": OFF}, "actions": "allocate, preempt"}, ("victims",)),
        ({"plugins": {"victims": OFF}, "actions": "allocate, reclaim"}, ("victims",)),
        ({"tiers": [], "plugins": {"own-policies": {}}}, ()),
    ],
)
def test_a_policy_is_missing_if_no_plugin_supplies_it(document, missing):
    register_plugin_builder("own-policies", OwnPolicies)
    assert Framework(Config.parse(document)).missing_policies == missing
