"""The classes that plugins and actions derive from, and the registries that find them by name."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Protocol,
    TypeAlias,
    TypeVar,
    runtime_checkable,
)

import msgspec

from muster.framework.plans import BindContext, SchedulingContext
from muster.model.errors import InputError, quoted

if TYPE_CHECKING:
    from muster.framework.framework import Framework

T = TypeVar("T")

Arguments: TypeAlias = Mapping[str, Any]
CycleState: TypeAlias = dict[str, Any]


class Options(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A subclass declares the `arguments` of a plugin or action, with their defaults."""


def parse_arguments(arguments: Arguments, options: type[T]) -> T:
    return msgspec.convert(arguments, options)


class Plugin:
    """Policy. The class itself is the usual builder, called with the plugin's `arguments`."""

    # Promises that its `depends` functions treat alike the members of a gang that differ only in
    # name and claim no volumes. If every plugin does, they are asked once for all such members.
    by_template: ClassVar[bool] = False

    def __init__(self, arguments: Arguments) -> None:
        parse_arguments(arguments, Options)

    def on_plugin_init(self, framework: "Framework") -> None:
        """Called once, in tier order. Add the plugin's functions here."""

    def on_cycle_start(self, framework: "Framework") -> None:
        """Called before the first action of each cycle."""

    def on_cycle_end(self, framework: "Framework") -> None:
        """Called after each cycle, however it ended."""


@runtime_checkable
class BindContextHandler(Protocol):
    def setup_bind_context_extension(self, state: CycleState, context: BindContext) -> None:
        """Called for each pod of a complete plan, to attach what must outlive the cycle."""


class Action:
    """Mechanism: one way to find room. Actions run in order until one has a complete plan."""

    max_hold_seconds: float | None = None  # Set by the action whose arguments bound every hold.
    aging_seconds: float | None = None  # Set by the action that reserves nodes.

    def on_action_init(self, arguments: Arguments) -> None:
        """Called once, with the action's entry in `configurations`."""
        parse_arguments(arguments, Options)

    def initialize(self) -> None:
        """Called before each `execute`."""

    def execute(self, framework: "Framework", context: SchedulingContext) -> Iterator[None] | None:
        """Set `context.outcome`. Yield during long work, so that watches and the Lease go on."""
        raise NotImplementedError

    def uninitialize(self) -> None:
        """Called after each `execute`, however it ended."""


PluginBuilder: TypeAlias = Callable[[Arguments], Plugin]


@cache
def _installed(group: str) -> EntryPoints:
    return entry_points(group=group)


class _Registry(Generic[T]):
    """Names registered in this process, and behind them the installed entry points."""

    def __init__(self, kind: str, group: str) -> None:
        self._kind = kind
        self._group = group
        self._registered: dict[str, T] = {}

    def register(self, name: str, builder: T) -> None:
        self._registered[name] = builder

    def get(self, name: str) -> T:
        if name not in self._registered:
            installed = _installed(self._group)
            if name not in installed.names:
                known = ", ".join(sorted(installed.names | self._registered.keys()))
                raise InputError(f"unknown {self._kind} {quoted(name)}; installed: {known}")
            self._registered[name] = installed[name].load()
        return self._registered[name]


_plugins: _Registry[PluginBuilder] = _Registry("plugin", "muster.plugins")
_actions: _Registry[Callable[[], Action]] = _Registry("action", "muster.actions")

register_plugin_builder = _plugins.register
get_plugin_builder = _plugins.get
register_action = _actions.register
get_action = _actions.get
