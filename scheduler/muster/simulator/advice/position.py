"""Where a waiting gang stands among the others of its queue."""

from msgspec import Struct

from muster.model.gangs import GangKey
from muster.state.views import Views, Waiter

_NAMED_AHEAD = 3


class Place(Struct, frozen=True):
    queue: str
    position: int  # From 1.
    length: int
    ahead: list[str]  # The first few.


def place_of(views: Views, key: GangKey, *, has_pods: bool) -> Place | None:
    """A suspended Job and a pod may have the same key, which `has_pods` tells apart."""

    def is_meant(waiter: Waiter) -> bool:
        return waiter.key == key and bool(waiter.pods) == has_pods

    queue = next((each.queue for each in views.waiters() if is_meant(each)), None)
    ahead: list[str] = []
    for each in views.in_order(queue) if queue is not None else ():
        if is_meant(each) and each.position:
            return Place(each.queue, each.position, each.length, ahead)
        if len(ahead) < _NAMED_AHEAD:
            ahead.append(str(each.key))
    return None
