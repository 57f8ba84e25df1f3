"""Holds back a unit whose pods the namespace's ResourceQuotas would refuse.

A gang's pods exist, so they are counted already and it is never held back.
"""

from collections.abc import Iterable, Iterator

from muster.framework import Cause, Holdings, Plugin, QueueUnit, Reason, Status
from muster.model.quotas import QUOTA_TOPIC, Footprint, ResourceQuota, resource_of
from muster.model.resources import format_amount


class NamespaceQuota(Plugin):
    def filter(self, unit: QueueUnit, holdings: Holdings) -> Status | None:
        """What can never fit is turned away early, so that it keeps no room from others."""
        for quota, name, asked in _bounds(unit, holdings):
            if asked > quota.hard[name]:
                why = f"it allows {_amount(name, quota.hard[name])} in all"
                return Status.unschedulable(_cause(quota, name, asked, why, "ever"))
        return None

    def pre_dequeue(self, unit: QueueUnit, holdings: Holdings) -> Status | None:
        for quota, name, asked in _bounds(unit, holdings):
            # Its status can lag behind pods that we have seen.
            used = max(quota.used.get(name, 0), _sum(unit.created, quota, name))
            assumed = _sum(unit.assumed, quota, name)
            if used + assumed + asked > quota.hard[name]:
                why = (
                    f"the namespace uses {_amount(name, used)} of {_amount(name, quota.hard[name])}"
                )
                if assumed:
                    why += f", and those ahead of it need {_amount(name, assumed)} more"
                return Status.wait(_cause(quota, name, asked, why, "now"))
        return None


def _bounds(unit: QueueUnit, holdings: Holdings) -> Iterator[tuple[ResourceQuota, str, int]]:
    usage = unit.footprint.usage
    for _, quota in sorted(holdings.quotas.get(unit.namespace, {}).items()) if usage else ():
        if quota.selector.matches(dict(unit.footprint.scopes)):
            yield from ((quota, name, usage[name]) for name in quota.hard if usage.get(name))


def _sum(footprints: Iterable[Footprint], quota: ResourceQuota, name: str) -> int:
    covered = (each for each in footprints if quota.selector.matches(dict(each.scopes)))
    return sum(each.usage.get(name, 0) for each in covered)


def _amount(name: str, amount: int) -> str:
    return format_amount(resource_of(name), amount)


def _cause(quota: ResourceQuota, name: str, asked: int, why: str, when: str) -> Cause:
    title = f"{QUOTA_TOPIC} {quota.key.partition('/')[2]}"
    message = f"{title} has no room for {_amount(name, asked)} {name}: {why}."
    return Cause(Reason.WAITING_FOR_QUOTA, message, f"{title} {name} {when}")
