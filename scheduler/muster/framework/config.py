"""The scheduler's configuration, in Volcano's form."""

from collections import Counter
from typing import Any

import msgspec

from muster.framework.plugin import Options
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


class Config(Options, frozen=True):
    actions: str = "allocate"
    tiers: tuple[Tier, ...] = (Tier((PluginOption("priority"), PluginOption("packing"))),)
    configurations: tuple[Configuration, ...] = ()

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
        return list(({name: PluginOption(name) for name in CONSTRAINT_PLUGINS} | listed).values())

    def _check(self) -> None:
        if not self.action_names:
            raise InputError("`actions` names no action, so nothing would be scheduled")
        configured = [configuration.name for configuration in self.configurations]
        listed = [option.name for tier in self.tiers for option in tier.plugins]
        sections = {"actions": self.action_names, "configurations": configured, "tiers": listed}
        for section, names in sections.items():
            for name, count in Counter(names).items():
                if count > 1:
                    raise InputError(f"`{section}` lists {quoted(name)} {count} times")
        for name in configured:
            if name not in self.action_names:
                raise InputError(f"`configurations` names {quoted(name)}, which `actions` lacks")
        for option in self.plugins:
            if option.name in CONSTRAINT_PLUGINS and not option.enable_predicate:
                raise InputError(f"the predicate of {quoted(option.name)} cannot be switched off")
