"""From a plan that needs victims to the moment when its room is really free."""

from collections.abc import Collection

from muster.framework import Snapshot
from muster.model.causes import Cause, Reason
from muster.state.books import Books
from muster.state.gang import Gang, Launch

# Others can take freed room before we bind, and to evict again at once could go on for ever.
_FIRST_PAUSE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 3600.0

ROOM_TAKEN = Cause(Reason.WAITING_FOR_VICTIMS, "Another scheduler took the room that was freed.")
OVERSTAYED = Cause(Reason.WAITING_FOR_VICTIMS, "A victim did not exit in time.")


def awaited_victims(books: Books, launch: Launch) -> Cause | None:
    """Evict them, once the gang is nominated, so that a restart finds what they went for."""
    pods = filter(None, map(books.pods.get, launch.victims))
    remaining = [pod for pod in pods if not pod.finished]
    launch.victims = dict.fromkeys(pod.uid for pod in remaining)
    if not remaining:
        return None
    gang = launch.gangs[0]
    for pod in () if launch.steps_left else remaining:
        if not pod.terminating:
            same = pod.namespace == gang.key.namespace
            whom = (
                f"gang {gang.key}" if same else f"a gang of the queue {gang.conduct.tenant.queue}"
            )
            books.release(pod, f"Muster evicted it to make room for {whom}.", preempted=True)
    exits = "1 evicted pod exits" if len(remaining) == 1 else f"{len(remaining)} evicted pods exit"
    return Cause(Reason.WAITING_FOR_VICTIMS, f"Its room is held while {exits}.", "victims")


def is_losing_members(books: Books, gang: Gang) -> bool:
    """Whether some of its bound members are about to go, and so must not be counted on."""
    if bound := gang.members.bound.keys():
        doomed = (books.released, *(launch.victims for launch in books.launches.values()))
        return any(uids and not bound.isdisjoint(uids) for uids in doomed)
    return False


def with_nominees(books: Books, circle: Collection[Gang], snapshot: Snapshot) -> Snapshot:
    """Nominated gangs go first after a restart. None may take the nodes cleared for another."""
    own = {pod.nominated for gang in circle for pod in gang.members.pending.values()} - {""}
    for gang in books.gangs if own else ():
        for pod in () if gang.conduct.waiting_since else gang.members.pending.values():
            if pod.nominated not in own and (at := snapshot.locate(pod.nominated)) is not None:
                snapshot = snapshot.with_rows({at: snapshot.row(at).with_pod(pod)})
    return snapshot


def pause(launch: Launch, now: float) -> None:
    for gang in launch.gangs:
        conduct = gang.conduct
        seconds = _FIRST_PAUSE_SECONDS * 2 ** min(conduct.wasted_evictions, 16)
        conduct.wasted_evictions += 1
        conduct.evict_after = now + min(seconds, _LONGEST_PAUSE_SECONDS)
