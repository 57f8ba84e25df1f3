"""Where a waiting gang stands among the others of its queue."""

from msgspec import Struct

from muster.model.gangs import GangKey
from muster.state.views import Views

_NAMED_AHEAD = 3


class Place(Struct, frozen=True):
    queue: str
    position: int  # From 1.
    length: int
    ahead: list[str]  # The first few.


def place_of(views: Views, key: GangKey, *, has_pods: bool) -> Place | None:
    """Among the gangs that have their members, or else among suspended Jobs and PodGroups."""
    if (found := views.in_order(key, has_pods=has_pods)) is None:
        return None
    queue, keys = found
    at = keys.index(key)
    return Place(queue, at + 1, len(keys), [str(each) for each in keys[: min(at, _NAMED_AHEAD)]])
