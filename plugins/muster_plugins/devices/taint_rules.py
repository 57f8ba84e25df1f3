"""Applies DeviceTaintRules, by which an admin taints devices that a driver publishes."""

from collections.abc import Callable, Iterable

from msgspec import structs

from muster_plugins.devices.entries import Device, DeviceClass, DeviceTaintRule
from muster_plugins.devices.selectors import compiled


def with_taints(
    rules: Iterable[DeviceTaintRule], classes: Callable[[str], DeviceClass | None], device: Device
) -> Device:
    added = [taint for rule in rules if _selects(rule, classes, device) for taint in rule.taints]
    return structs.replace(device, taints=(*device.taints, *added)) if added else device


def _selects(
    rule: DeviceTaintRule, classes: Callable[[str], DeviceClass | None], device: Device
) -> bool:
    """As in Kubernetes, a rule passes over a device on which its selector fails."""
    named = zip((rule.driver, rule.pool, rule.device), device.id, strict=True)
    if any(wanted not in ("", actual) for wanted, actual in named):
        return False
    expressions = rule.selectors
    if rule.class_name:
        if (found := classes(rule.class_name)) is None:
            return False
        expressions = found.selectors + expressions
    # A selector that Muster cannot compile is left out, so that no taint is missed.
    selectors = [each for each in map(compiled, expressions) if not isinstance(each, str)]
    return all(each.verdict(device, lambda _: None) is True for each in selectors)
