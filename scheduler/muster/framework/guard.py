"""The border to plugin code: every call is timed, and a failure names the plugin."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar, TypeVarTuple

from msgspec import Struct

from muster.model.causes import Cause, Reason

A = TypeVar("A")
H = TypeVar("H", bound="_OfPlugin")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class PluginError(Exception):
    """A plugin or action raised. That costs one cycle, and never the process."""

    def __init__(self, culprit: str, error: BaseException) -> None:
        text = f"{culprit} failed: {type(error).__name__}: {error}"
        super().__init__(text.encode(errors="backslashreplace").decode())
        self.cause = Cause(Reason.ERROR, str(self), topic=f"{culprit} failed")


class _OfPlugin(Protocol):
    @property
    def plugin(self) -> str: ...


class _Stage(Struct, frozen=True):
    stages: dict[str, tuple[int, int]]
    name: str
    clock: Callable[[], int]

    def __enter__(self) -> None:
        self.stages.setdefault(self.name, (self.clock(), 0))

    def __exit__(self, *exception: object) -> None:
        self.stages[self.name] = self.stages[self.name][0], self.clock()


class Stopwatch:
    """The current cycle's timings, by an injected clock of nanoseconds, and its counts of work."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self.reset()

    def reset(self) -> None:
        self.stages: dict[str, tuple[int, int]] = {}
        self.plugin_ns: dict[str, int] = defaultdict(int)
        self.steps = 0  # Taken from the cycle's budget.
        self.granted_steps = 0  # Added to that budget.
        self.load = 0.0  # Work since the cycle last yielded, in tenths of a millisecond.
        self.earlier_load = 0.0

    @property
    def work(self) -> float:
        """All the cycle's load so far."""
        return self.earlier_load + self.load

    def stage(self, name: str) -> "_Stage":
        """A stage that is entered again lasts from its first start to its last end."""
        return _Stage(self.stages, name, self._clock)

    def call(self, plugin: str, fn: Callable[[*Ts], T], *arguments: *Ts) -> T:
        start = self._clock()
        try:
            return fn(*arguments)
        except (Exception, SystemExit) as error:
            raise PluginError(f"Plugin {plugin}", error) from error
        finally:
            self.plugin_ns[plugin] += self._clock() - start

    def call_each(self, hooks: Iterable[H], fn: Callable[[H, A], T | None], argument: A) -> list[T]:
        """`call` for a row of short calls, with one reading of the clock between each two.

        Returns the results that are not None.
        """
        results, clock, plugin_ns = [], self._clock, self.plugin_ns
        start = clock()
        for hook in hooks:
            try:
                if (result := fn(hook, argument)) is not None:
                    results.append(result)
            except (Exception, SystemExit) as error:
                raise PluginError(f"Plugin {hook.plugin}", error) from error
            end = clock()
            plugin_ns[hook.plugin] += end - start
            start = end
        return results
