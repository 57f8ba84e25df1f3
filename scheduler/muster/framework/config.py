"""The scheduler's config file: Volcano's keys, plus `plugins` and `coordinator`.

`Config.parse` folds `plugins` into the other keys. The leader publishes the result, so the command
line of a release that does not know `plugins` can still read it.
"""

import math
from collections import Counter
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.framework.plugin import Options
from muster.model.durations import parse_duration
from muster.model.errors import InputError, quoted
from muster.model.maintenance import Maintenance, MaintenanceConfig

# The plugins that enforce Kubernetes' own constraints run whether or not `tiers` lists them. A
# rejected node is reported under the first one that rejects it, in kube-scheduler's order.
CONSTRAINT_PLUGINS = (
    "unsupported",
    "taints",
    "nodeaffinity",
    "hostports",
    "cards",
    "devices",
    "resources",
    "volumes",
    "topologyspread",
    "podaffinity",
    "topology",
)
_OWNERS = "owners"  # The plugin that `--gangs-from-owners` adds.
_AFTER_CONSOLIDATE = ("reclaim", "preempt", "reserve")


class PluginOption(Options, frozen=True):
    name: str
    arguments: dict[str, Any] = {}
    enable_predicate: bool = True
    enable_node_order: bool = True


class _Override(Options, frozen=True):
    """An entry of `plugins`. What it leaves out stays as `tiers` has it."""

    enabled: bool = True
    arguments: dict[str, Any] = {}
    enable_predicate: bool | None = None
    enable_node_order: bool | None = None

    def applied_to(self, option: PluginOption) -> PluginOption:
        return PluginOption(
            option.name,
            option.arguments | self.arguments,
            option.enable_predicate if self.enable_predicate is None else self.enable_predicate,
            option.enable_node_order if self.enable_node_order is None else self.enable_node_order,
        )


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

    def without(self, plugin: str) -> "CoordinatorConfiguration":
        stages = msgspec.to_builtins(self) | {
            stage: [name for name in names if name != plugin]
            for stage, names in self.stages.items()
            if stage != "tenantPlugin"
        }
        return msgspec.convert(stages, CoordinatorConfiguration)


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
    # Unless these are set, they are not published, so older command lines can read the rest.
    repair_timeout: str | msgspec.UnsetType = msgspec.UNSET
    maintenance: MaintenanceConfig | msgspec.UnsetType = msgspec.UNSET

    @classmethod
    def parse(cls, document: object) -> "Config":
        try:
            file = msgspec.convert(document, _File)
        except msgspec.ValidationError as error:
            raise InputError(str(error)) from error
        config = cls(*(getattr(file, name) for name in cls.__struct_fields__))
        for name, override in file.overrides.items():
            config = config._with(name, override) if override.enabled else config._without(name)
        config._check()
        return config

    @classmethod
    def of_file(cls, documents: list[object], *, gangs_from_owners: bool) -> "Config":
        if len(documents) > 1:
            raise InputError(f"a config is one document, and this file has {len(documents)}")
        config = cls.parse(documents[0] if documents else {})
        return config.with_gangs_from_owners() if gangs_from_owners else config

    @property
    def action_names(self) -> list[str]:
        """As listed, but `consolidate` comes after `allocate` and before any eviction."""
        names = [name.strip() for name in self.actions.split(",") if name.strip()]
        if "consolidate" in names:
            names.remove("consolidate")
            later = (at for at, name in enumerate(names) if name in _AFTER_CONSOLIDATE)
            names.insert(next(later, len(names)), "consolidate")
        return names

    @property
    def plugins(self) -> list[PluginOption]:
        """Every plugin that runs, in order."""
        listed = {option.name: option for tier in self.tiers for option in tier.plugins}
        options = {name: PluginOption(name) for name in CONSTRAINT_PLUGINS} | listed
        for names in self.coordinator.stages.values():
            options |= {name: PluginOption(name) for name in names if name not in options}
        return list(options.values())

    @property
    def is_built_in(self) -> bool:
        """Whether it names no plugin or action but Muster's own."""
        default = Config()
        plugins = {_OWNERS, *(option.name for option in default.plugins)}
        actions = {"consolidate", *default.action_names}
        return {each.name for each in self.plugins} <= plugins and {*self.action_names} <= actions

    @property
    def repair_seconds(self) -> float:
        text = self.repair_timeout
        return (
            math.inf if text in (msgspec.UNSET, "never") else _positive("repairTimeout", str(text))
        )

    @property
    def gangs_from_owners(self) -> bool:
        return any(option.name == _OWNERS for option in self.plugins)

    def read_maintenance(self) -> Maintenance:
        stated = self.maintenance
        return Maintenance(MaintenanceConfig() if stated is msgspec.UNSET else stated)

    def with_gangs_from_owners(self) -> "Config":
        return self._with(_OWNERS, _Override())

    def _with(self, name: str, override: _Override) -> "Config":
        tiers = self.tiers
        if not any(option.name == name for tier in tiers for option in tier.plugins):
            tiers += (Tier((PluginOption(name),)),)
        changed = (
            tuple(override.applied_to(each) if each.name == name else each for each in tier.plugins)
            for tier in tiers
        )
        return replace(self, tiers=tuple(map(Tier, changed)))

    def _without(self, name: str) -> "Config":
        if name in (*CONSTRAINT_PLUGINS, self.coordinator.tenant_plugin):
            role = (
                "enforces a constraint" if name in CONSTRAINT_PLUGINS else "is the `tenantPlugin`"
            )
            raise InputError(f"{quoted(name)} cannot be switched off, as it {role}")
        if not any(option.name == name for option in self.plugins):
            raise InputError(f"`plugins` switches off {quoted(name)}, which does not run")
        kept = (tuple(each for each in tier.plugins if each.name != name) for tier in self.tiers)
        return replace(
            self, tiers=tuple(map(Tier, kept)), coordinator=self.coordinator.without(name)
        )

    def _check(self) -> None:
        if not self.action_names:
            raise InputError("`actions` names no action, so nothing would be scheduled")
        _ = self.coordinator.period_seconds, self.coordinator.half_life_seconds, self.repair_seconds
        self.read_maintenance()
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


class _File(Config, frozen=True):
    overrides: dict[str, _Override] = msgspec.field(default_factory=dict, name="plugins")
