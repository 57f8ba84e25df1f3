"""What a gang that lacks its quorum may hold, for how long, and when its survivors are deleted."""

import math

from msgspec import structs

from muster.framework import Hold, HoldKind, NodeRow
from muster.framework.holds import Rank
from muster.model.durations import doubled
from muster.model.pods import Pod
from muster.state.cache.holds import WAITING, HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.health import Health
from muster.state.gangs.members import Stage, stage_of
from muster.state.gangs.phases import Damaged, HalfBound
from muster.state.gangs.status import GangStatus
from muster.state.queue.order import Urgency
from muster.state.queue.scheduling_queue import SHORTEST_PAUSE_SECONDS

_REPLACEMENT_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 300.0


class Repairs:
    def __init__(
        self,
        pods: PodCache,
        nodes: NodeCache,
        holds: HoldCache,
        gangs: GangCache,
        health: Health,
        max_hold_seconds: float,
    ) -> None:
        self._pods = pods
        self._nodes = nodes
        self._holds = holds
        self._gangs = gangs
        self._health = health
        self._replacement_seconds = min(_REPLACEMENT_SECONDS, max_hold_seconds)
        self._lost: dict[Gang, list[Pod]] = {}  # Since each gang's last review.

    def note_room_freed(self, gang: Gang, old: Pod, new: Pod | None, now: float) -> None:
        """A bound member has ended or gone. Unless it succeeded, another may come in its place."""
        succeeded = new is not None and stage_of(new) is Stage.SUCCEEDED
        node_failed_it = (new and new.rejected) or now >= old.overdue_at
        if old.queue and not succeeded and not node_failed_it:
            self._lost.setdefault(gang, []).append(old)

    def review(self, gang: Gang, now: float) -> float:
        """Returns when the gang must be reviewed again."""
        lost, status = self._lost.pop(gang, []), self._gangs.status(gang)
        if gang.plan:
            return math.inf
        delete_at = self._deletion_time(gang, status)
        if now >= delete_at:
            self._delete_survivors(gang, status)
        elif lost and self._expects_replacements(gang, status):
            self._hold_room(gang, status, lost, now)
        return min(delete_at if now < delete_at else math.inf, self._expire(gang, status, now))

    def _deletion_time(self, gang: Gang, status: GangStatus) -> float:
        match gang.phase:
            case HalfBound(since=since) if status.quorum:
                return since + status.wait_seconds
            case Damaged(since=float(since)) if status.quorum and status.spec.repair_seconds:
                return since + status.spec.repair_seconds
        return math.inf

    def _delete_survivors(self, gang: Gang, status: GangStatus) -> None:
        """Free the room of a gang that cannot be made whole, so that its owner can start afresh."""
        if isinstance(gang.phase, HalfBound):
            plan, why = gang.phase.first_plan, "the rest could not be bound within its wait time"
        else:
            plan, why = "", "it was not repaired within its muster.dev/repair-timeout"
        message = f"Gang {gang.key} had {status.counted} of {status.minimum} members, and {why}."
        deleted = [self._pods.delete(pod, message) for pod in self._health.survivors(gang, plan)]
        # Releasing holds wakes the gang to take them again, so it must not happen at each review.
        if any(deleted):
            self._holds.release(self._holds.of(gang.key, *WAITING))

    def _expects_replacements(self, gang: Gang, status: GangStatus) -> bool:
        bound = gang.members.bound.keys()
        ending = status.jobs and not any(job.active for job in status.jobs)
        damaged = isinstance(gang.phase, Damaged) and status.quorum is not None
        return damaged and bool(bound) and not ending and not self._pods.any_doomed(bound)

    def _hold_room(self, gang: Gang, status: GangStatus, lost: list[Pod], now: float) -> None:
        """An owner takes a moment to make a replacement, and other pods would take its room."""
        assert status.quorum is not None
        held = self._holds.of(gang.key, HoldKind.REPLACEMENT, HoldKind.PARTIAL)
        expires, rank = now + self._replacement_seconds, Rank(Urgency.REPAIR, (), gang.arrival)
        for pod in lost[: max(status.quorum.root.missing(status.counts) - len(held), 0)]:
            stand_in = structs.replace(
                pod, uid=f"{pod.uid}/replacement", node="", terminating=False, deleted_at=None
            )
            if (row := self._nodes.row(pod.node)) and _could_return(stand_in, row):
                hold = Hold(gang.key, HoldKind.REPLACEMENT, stand_in, pod.node, expires, rank)
                self._holds.replace([], [hold])

    def _expire(self, gang: Gang, status: GangStatus, now: float) -> float:
        """Release the holds that are overdue or pointless. Returns when to look at them again."""
        holds = self._holds.of(gang.key, *WAITING)
        if holds:
            self._holds.release([h for h in holds if h.expires <= now or self._is_moot(h, gang)])
        if any(hold.kind is HoldKind.PARTIAL and hold.expires <= now for hold in holds):
            # The gang holds nothing for as long again, or it would just take the same places back.
            pause = doubled(SHORTEST_PAUSE_SECONDS, gang.wait.expired_holds, _LONGEST_PAUSE_SECONDS)
            gang.pause_holding(now + max(status.wait_seconds, pause))
        elif 0 < gang.wait.hold_after <= now:
            gang.resume_holding()
            self._gangs.activate(gang)
        times = (
            gang.wait.hold_after,
            *(hold.expires for hold in self._holds.of(gang.key, *WAITING)),
        )
        return min((time for time in times if time > now), default=math.inf)

    def _is_moot(self, hold: Hold, gang: Gang) -> bool:
        if hold.kind is HoldKind.REPLACEMENT:
            return not self._expects_replacements(gang, self._gangs.status(gang))
        if hold.kind is HoldKind.PLACEHOLDER:
            return not gang.members.bound
        # Places kept after failed binds are for finishing a gang, which needs some of it bound.
        return hold.rank.urgency == Urgency.HALF_BOUND and not isinstance(gang.phase, HalfBound)


def _could_return(pod: Pod, row: NodeRow) -> bool:
    """A node that is being drained will take no replacement."""
    tolerated = not any(map(pod.shape.is_barred_by, row.node.taints))
    reserved = {uid for uid, hold in row.holds.items() if hold.kind is HoldKind.RESERVATION}
    return tolerated and not row.node.cordoned and row.without_pods(reserved).admits(pod)
