"""Gangs go in order of priority, then of Koordinator's sub-priority, then of age."""

import re

from muster.framework import Framework, Holdings, Plugin, QueuedGang, QueueUnit

_SUB_PRIORITY = "koordinator.sh/priority"


class Priority(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_gang_order_fn(_order)

    def score(self, unit: QueueUnit, holdings: Holdings) -> int:
        return unit.priority


def _order(gang: QueuedGang) -> tuple[float, ...]:
    return -gang.priority, -_sub_priority(gang.labels.get(_SUB_PRIORITY)), gang.created


def _sub_priority(text: str | None) -> int:
    """Koordinator reads Go's integer literals, and takes a malformed one as zero."""
    if text is None:
        return 0
    try:
        value = int(text, 8 if re.fullmatch(r"0[0-7]+", text) else 0)
    except ValueError:
        return 0
    return value if abs(value) < 2**31 else 0
