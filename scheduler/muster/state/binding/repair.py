"""What a gang that lacks its quorum may hold, for how long, and when its survivors are deleted."""

import math

from msgspec import structs

from muster.framework import Accounts, Framework, Hold, HoldKind, NodeRow
from muster.framework.holds import Rank
from muster.model.durations import doubled
from muster.model.evictions import EvictionCause, Grounds
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.state.cache.holds import WAITING, HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.groups import GangGroups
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
        groups: GangGroups,
        health: Health,
        accounts: Accounts,
        framework: Framework,
    ) -> None:
        self._accounts = accounts
        self._cluster_timeout = framework.repair_seconds
        self._pods = pods
        self._nodes = nodes
        self._holds = holds
        self._gangs = gangs
        self._groups = groups
        self._health = health
        self._replacement_seconds = min(_REPLACEMENT_SECONDS, framework.max_hold_seconds)
        self._lost: dict[Gang, list[Pod]] = {}  # Since each gang's last review.
        # For a running gang, the gangs of its group that hold room only for its sake.
        self._held_for: dict[Gang, set[GangKey]] = {}

    def recall(self) -> None:
        """Of the members that were lost before this term, only the failed ones are left to see."""
        for gang in self._gangs:
            for pod in sorted(gang.members.all.values(), key=lambda pod: -pod.created):
                if stage_of(pod) is Stage.FAILED and not pod.rejected:
                    self._lost.setdefault(gang, []).append(pod)

    def note_room_freed(self, gang: Gang, old: Pod, new: Pod | None, now: float) -> None:
        """A bound member has ended or gone. Unless it succeeded, another may come in its place."""
        succeeded = new is not None and stage_of(new) is Stage.SUCCEEDED
        node_failed_it = (new and new.rejected) or now >= old.overdue_at
        if old.queue and not succeeded and not node_failed_it:
            self._lost.setdefault(gang, []).append(old)

    def review(self, gang: Gang, now: float) -> float:
        """Returns when the gang must be reviewed again."""
        lost = self._lost.pop(gang, [])
        if gang in self._held_for and not self._has_survivors(gang):
            for other in filter(None, map(self._gangs.get, self._held_for.pop(gang))):
                self._gangs.touch(other)
        if gang.plan:
            return math.inf
        in_need = lost or isinstance(gang.phase, HalfBound | Damaged)
        if not (in_need or gang.wait.hold_after or self._holds.of(gang.key, *WAITING)):
            return math.inf
        status = self._gangs.status(gang)
        delete_at = self._deletion_time(gang, status)
        if now >= delete_at:
            self._delete_survivors(gang, status, now)
        elif lost:
            self._hold_room(gang, status, lost, now)
        return min(delete_at if now < delete_at else math.inf, self._expire(gang, status, now))

    def _deletion_time(self, gang: Gang, status: GangStatus) -> float:
        match gang.phase:
            case HalfBound(since=since) if status.quorum:
                return since + status.wait_seconds
            case Damaged(since=float(since)) if status.quorum:
                return since + self._timeout(gang, status)[0]
        return math.inf

    def _timeout(self, gang: Gang, status: GangStatus) -> tuple[float, str]:
        """How long a damaged gang's survivors are kept, and which setting says so."""
        if status.spec.repair_seconds:
            return status.spec.repair_seconds, "its muster.dev/repair-timeout"
        # A gang whose quorum was only raised has all that it ran with, and has asked for nothing.
        staged = status.pod_group and status.pod_group.later_stages
        survivor = next(iter(gang.members.bound.values()), None)
        if not (survivor and (staged or gang.has_lost_members(status.counted))):
            return math.inf, ""
        for queue in self._accounts.tree.path(survivor.queue):
            if queue.repair_seconds:
                return queue.repair_seconds, f"the default repair-timeout of the Queue {queue.key}"
        return self._cluster_timeout, "the cluster's default repair-timeout"

    def _delete_survivors(self, gang: Gang, status: GangStatus, now: float) -> None:
        """Free the room of a gang that cannot be made whole, so that its owner can start afresh."""
        if isinstance(gang.phase, HalfBound):
            plan, why = gang.phase.first_plan, "the rest could not be bound within its wait time"
        else:
            plan, why = "", f"it was not repaired within {self._timeout(gang, status)[1]}"
        message = f"Gang {gang.key} had {status.counted} of {status.minimum} members, and {why}."
        cause = EvictionCause(Grounds.HALF_BOUND if plan else Grounds.REPAIR_TIMEOUT, now)
        deleted = self._pods.release(self._health.survivors(gang, plan), gang.key, message, cause)
        # Releasing holds wakes the gang to take them again, so it must not happen at each review.
        if deleted:
            self._holds.release(self._holds.of(gang.key, *WAITING))

    def _awaits(self, gang: Gang, status: GangStatus, lost: Pod) -> bool:
        """Whether running pods, of the gang or of its gang group, need a lost member replaced."""
        ending = status.jobs and not any(job.active for job in status.jobs)
        if ending or not self._gangs.jobs.will_replace(lost) or isinstance(gang.phase, HalfBound):
            return False
        if not gang.members.bound:
            other = self._groups.running_dependent(gang)
            if status.quorate or other is None or not self._has_survivors(other):
                return False
            self._held_for.setdefault(other, set()).add(gang.key)
            return True
        leaders = gang.members.leaders(Stage.BOUND)
        leaderless = lost.leads and not any(pod.created > lost.created for pod in leaders)
        short = leaderless or isinstance(gang.phase, Damaged)
        return short and status.quorum is not None and self._has_survivors(gang)

    def _has_survivors(self, gang: Gang) -> bool:
        return bool(bound := gang.members.bound.keys()) and not self._pods.any_doomed(bound)

    def _hold_room(self, gang: Gang, status: GangStatus, lost: list[Pod], now: float) -> None:
        """An owner takes a moment to make a replacement, and other pods would take its room."""
        held = self._holds.of(gang.key, HoldKind.REPLACEMENT, HoldKind.PARTIAL)
        expires, rank = now + self._replacement_seconds, Rank(Urgency.REPAIR, (), gang.arrival)
        if status.quorum:
            missing = status.quorum.root.missing(status.counts)
        else:  # The last member has gone, and the gang's size with it.
            missing = lost[0].placement.quorum if lost[0].placement else 1
        for at, pod in enumerate(sorted(lost, key=lambda pod: not pod.leads), start=len(held)):
            stand_in = structs.replace(
                pod,
                uid=f"{pod.uid}/replacement",
                node="",
                phase="Pending",
                terminating=False,
                deleted_at=None,
            )
            needed = (pod.leads or at < missing) and self._awaits(gang, status, pod)
            if needed and _could_return(stand_in, self._nodes.row(pod.node)):
                hold = Hold(gang.key, HoldKind.REPLACEMENT, stand_in, pod.node, expires, rank)
                self._holds.replace([], [hold])

    def _expire(self, gang: Gang, status: GangStatus, now: float) -> float:
        """Release the holds that are overdue or pointless. Returns when to look at them again."""
        holds = self._holds.of(gang.key, *WAITING)
        if holds:
            # A stage that has begun keeps its places until its pods no longer need any.
            expected = {pod.uid for pod in status.expected}
            spent = (h for h in holds if h.pod.expected and h.pod.uid not in expected)
            ended = {hold.pod.uid for hold in spent if not status.needed}
            ended.update(h.pod.uid for h in holds if h.expires <= now or self._is_moot(h, gang))
            self._holds.release([hold for hold in holds if hold.pod.uid in ended])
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
            row, status = self._nodes.row(hold.node), self._gangs.status(gang)
            return not (self._awaits(gang, status, hold.pod) and _could_return(hold.pod, row))
        if hold.kind is HoldKind.PLACEHOLDER:
            # A stage may succeed just before its operator creates the next.
            goes_on = hold.pod.expected and self._gangs.status(gang).counted
            return not (gang.members.bound or goes_on)
        # Places kept after failed binds are for finishing a gang, which needs some of it bound.
        return hold.rank.urgency == Urgency.HALF_BOUND and not isinstance(gang.phase, HalfBound)


def _could_return(pod: Pod, row: NodeRow | None) -> bool:
    """A node that is being drained will take no replacement."""
    if row is None or row.node.cordoned or any(map(pod.shape.is_barred_by, row.node.taints)):
        return False
    reserved = {uid for uid, hold in row.holds.items() if hold.kind is HoldKind.RESERVATION}
    return row.without_pods({pod.uid, *reserved}).admits(pod)
