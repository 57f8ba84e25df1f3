"""The scheduler's configuration, in Volcano's form."""

from collections import Counter
from typing import Any

import msgspec

from muster.framework.plugin import Options
from muster.model.durations import parse_duration
from muster.model.errors import InputError, quoted

# These enforce Kubernetes' own constraints, so they run whether or not `tiers` lists them. Their
# order is that in which a node's refusal is attributed, and follows kube-scheduler's.
CONSTRAINT_PLUGINS = (
    "unsupported",
    "taints",
    "nodeaffinity",
    "hostports",
    "cards",
    "resources",
    "volumes",
    "topologyspread",
    "podaffinity",
    "topology",
)


class PluginOption(Options, frozen=True):
    name: str
    arguments: dict[str, Any] = {}
    enable_predicate: bool = True
    enable_node_order: bool = True


class Tier(Options, frozen=True):
    plugins: tuple[PluginOption, ...] = ()


class Configuration(Options, frozen=True):
    name: str
    arguments: dict[str, Any] = {}


class CoordinatorConfiguration(Options, frozen=True):
    schedule_period: str = "30s"
    tenant_plugin: str = "quota"
    pre_filter_plugins: tuple[str, ...] = ("quota",)
    filter_plugins: tuple[str, ...] = ("quota", "resourcequota")
    score_plugins: tuple[str, ...] = ("priority",)
    pre_dequeue_plugins: tuple[str, ...] = ("resourcequota",)
    usage_half_life: str = "6h"

    @property
    def period_seconds(self) -> float:
        return _positive("schedulePeriod", self.schedule_period)

    @property
    def half_life_seconds(self) -> float:
        return _positive("usageHalfLife", self.usage_half_life)

    @property
    def stages(self) -> dict[str, tuple[str, ...]]:
        return {
            "tenantPlugin": (self.tenant_plugin,),
            "preFilterPlugins": self.pre_filter_plugins,
            "filterPlugins": self.filter_plugins,
            "scorePlugins": self.score_plugins,
            "preDequeuePlugins": self.pre_dequeue_plugins,
        }


def _positive(key: str, text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise InputError(f"`{key}` is {quoted(text)}, but must be above zero")
    return seconds


_DEFAULT_TIER = Tier(tuple(map(PluginOption, ("priority", "fairshare", "victims", "packing"))))


class Config(Options, frozen=True):
    actions: str = "allocate, reclaim, preempt, reserve"
    tiers: tuple[Tier, ...] = (_DEFAULT_TIER,)
    configurations: tuple[Configuration, ...] = ()
    coordinator: CoordinatorConfiguration = CoordinatorConfiguration()

    @classmethod
    def parse(cls, document: object) -> "Config":
        try:
            config = msgspec.convert(document, cls)
        except msgspec.ValidationError as error:
            raise InputError(str(error)) from error
        config._check()
        return config

    @property
    def action_names(self) -> list[str]:
        return [name.strip() for name in self.actions.split(",") if name.strip()]

    @property
    def plugins(self) -> list[PluginOption]:
        """Every plugin that runs, in order."""
        listed = {option.name: option for tier in self.tiers for option in tier.plugins}
        options = {name: PluginOption(name) for name in CONSTRAINT_PLUGINS} | listed
        for names in self.coordinator.stages.values():
            options |= {name: PluginOption(name) for name in names if name not in options}
        return list(options.values())

    def _check(self) -> None:
        if not self.action_names:
            raise InputError("`actions` names no action, so nothing would be scheduled")
        _ = self.coordinator.period_seconds, self.coordinator.half_life_seconds
        configured = [configuration.name for configuration in self.configurations]
        listed = [option.name for tier in self.tiers for option in tier.plugins]
        sections = {"actions": self.action_names, "configurations": configured, "tiers": listed}
        for section, names in (*sections.items(), *self.coordinator.stages.items()):
            for name, count in Counter(names).items():
                if count > 1:
                    raise InputError(f"`{section}` lists {quoted(name)} {count} times")
        for name in configured:
            if name not in self.action_names:
                raise InputError(f"`configurations` names {quoted(name)}, which `actions` lacks")
        for option in self.plugins:
            if option.name in CONSTRAINT_PLUGINS and not option.enable_predicate:
                raise InputError(f"the predicate of {quoted(option.name)} cannot be switched off")
