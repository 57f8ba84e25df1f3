"""Shortens a long backlog, so that a change which is of no use is found out cheaply.

What does not start the gang with few rivals is taken not to start it with all of them.
"""

from muster.model.causes import Reason
from muster.simulator.advice.levers import Case
from muster.state.events import EntryUpdated, Event, PodGroupUpdated, PodUpdated
from muster.state.views import Views, Waiter

_RIVALS = 64  # How many of those that have waited longest stay in any case.


def far_back(case: Case) -> set[str]:
    """The UIDs of the objects of rivals that can be left out. Empty if the backlog is short."""
    if any(pod.shape.affinity or pod.shape.spread for pod in (*case.pods, *case.expected)):
        return set()  # A rival's pods may be what opens a node to it.
    views = case.views
    kept = {case.goal.unit, *(pod.gang_key for pod in case.pods), *(h.owner for h in views.holds())}
    rivals = [each for each in views.waiters() if each.key not in kept and _only_waits(views, each)]
    if len(rivals) <= 2 * _RIVALS:
        return set()
    rivals.sort(key=lambda each: each.since)
    return {uid for each in rivals[_RIVALS:] for uid in _uids(views, each)}


def without(objects: list[Event], uids: set[str]) -> list[Event]:
    def stays(event: Event) -> bool:
        match event:
            case PodUpdated(pod):
                return bool(pod.node) or not (pod.uid in uids or pod.owner_uid in uids)
            case PodGroupUpdated(group):
                return group.uid not in uids
            case EntryUpdated(entry):
                return getattr(entry, "uid", None) not in uids
        return True

    return list(filter(stays, objects))


def _only_waits(views: Views, waiter: Waiter) -> bool:
    """Whether it lacks room or quota, has nothing running, and no other gang depends on it."""
    gang = views.gang(waiter.key)
    if gang and (gang.members.bound or views.status(gang).spec.gang_group):
        return False
    return waiter.reason in (Reason.UNSCHEDULABLE, Reason.WAITING_FOR_QUOTA)


def _uids(views: Views, waiter: Waiter) -> list[str]:
    if waiter.pods and (gang := views.gang(waiter.key)):
        return [*gang.members.pending, *([gang.pod_group.uid] if gang.pod_group else [])]
    return [views.suspended[waiter.key].source.uid]
