"""Maintenance windows: how Nodes and the config state them, and which work they keep off."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from muster.model.durations import parse_duration
from muster.model.errors import InputError, quoted
from muster.model.nodes import HOSTNAME, Node, Window
from muster.model.pods import Pod
from muster.model.selectors import LabelSelector, Requirement
from muster.model.wire import equalities, timestamp

MAINTENANCE = "muster.dev/maintenance"
SHORTEST_SECONDS = 1.0  # No work takes less, so that nothing is bound once a window has begun.
_YEARS = range(1971, 9999)


class _Strict(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class _Expression(_Strict, frozen=True):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()


class _Selector(_Strict, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[_Expression, ...] = ()


class _Window(_Strict, frozen=True):
    name: str
    start: str = field(name="from")
    end: str = field(name="to")
    node_selector: dict[str, Any]


class MaintenanceConfig(_Strict, frozen=True):
    lead_time: str = "4h"
    windows: tuple[dict[str, Any], ...] = ()  # Each is read alone, so that an error can name it.


class Maintenance:
    """The config's windows and lead time."""

    def __init__(self, config: MaintenanceConfig) -> None:
        try:
            if (seconds := parse_duration(config.lead_time)) < 0:
                raise InputError("it is below zero")
        except InputError as error:
            raise InputError(f"`maintenance.leadTime`: {error}") from error
        self.lead_seconds = max(seconds, SHORTEST_SECONDS)
        self.windows: dict[Window, LabelSelector] = {}
        for number, stated in enumerate(config.windows, start=1):
            try:
                window, selector = _configured(msgspec.convert(stated, _Window))
                if any(each.name == window.name for each in self.windows):
                    raise InputError("another window has the same name")
            except (InputError, msgspec.ValidationError) as error:
                name = quoted(stated["name"]) if stated.get("name") else number
                raise InputError(f"maintenance window {name}: {error}") from error
            self.windows[window] = selector

    def windows_of(self, node: Node, now: float) -> tuple[Window, ...]:
        """The node's own and the config's that have not ended, the first to start first."""
        selected = (
            window
            for window, selector in self.windows.items()
            if now < window.end and selector.matches(node.labels)
        )
        return tuple(sorted((*(each for each in node.windows if now < each.end), *selected)))

    def seconds_needed(self, pod: Pod) -> float:
        """For how long a node must stay in service to take a planned pod."""
        if pod.owners and pod.owners[0].kind == "DaemonSet":
            return -math.inf  # It belongs to its node, and a drain leaves it there.
        return SHORTEST_SECONDS if pod.repairs else pod.run_seconds or self.lead_seconds

    def last_start(self, pod: Pod, node: Node) -> float:
        """Until when a planned pod may be bound to a node, before the node's next window."""
        return node.windows[0].start - self.seconds_needed(pod) if node.windows else math.inf


def annotated_windows(annotations: Mapping[str, str]) -> tuple[Window, ...]:
    """An annotation that cannot be read may mean any time, so it is one endless window."""
    intervals = filter(None, map(str.strip, annotations.get(MAINTENANCE, "").split(",")))
    windows = []
    try:
        for interval in intervals:
            if interval.count("/") != 1:
                raise InputError(f"{quoted(interval)} is not of the form FROM/TO")
            windows.append(Window(*_interval(*interval.split("/"))))
    except InputError as error:
        return (Window(0.0, math.inf, problem=f"its annotation {MAINTENANCE} is invalid: {error}"),)
    return tuple(windows)


def describe(window: Window) -> str:
    name = f" {quoted(window.name)}" if window.name else ""
    return f"maintenance window{name} from {timestamp(window.start)} to {timestamp(window.end)}"


def _configured(stated: _Window) -> tuple[Window, LabelSelector]:
    labels = stated.node_selector
    is_plain = labels.keys().isdisjoint(("matchLabels", "matchExpressions"))
    selector = msgspec.convert({"matchLabels": labels} if is_plain else labels, _Selector)
    requirements = list(equalities(selector.match_labels))
    for each in selector.match_expressions:
        if bool(each.values) != (takes_values := each.operator in ("In", "NotIn")):
            what = "needs" if takes_values else "takes no"
            raise InputError(f"{each.operator} on {quoted(each.key)} {what} values")
        requirements.append(Requirement(each.key, each.operator, each.values))
    if not stated.name:
        raise InputError("its name is empty")
    by_name = any((each.key, each.operator) == (HOSTNAME, "In") for each in requirements)
    window = Window(*_interval(stated.start, stated.end), stated.name, covers_new_nodes=not by_name)
    return window, LabelSelector(tuple(requirements))


def _interval(first: str, last: str) -> tuple[float, float]:
    start, end = _time(first.strip()), _time(last.strip())
    if end <= start:
        raise InputError(f"its end {quoted(last)} is not after its start {quoted(first)}")
    return start, end


def _time(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if not (moment and moment.tzinfo and moment.year in _YEARS):
        raise InputError(f"{quoted(text)} is not a time with a zone, such as 2030-01-31T09:00:00Z")
    return moment.timestamp()
