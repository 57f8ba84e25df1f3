"""Owns each committed plan until it is bound. No pod of a plan is bound until all are ready to be.

A plan first waits for its pre-bind steps, its victims and its plugins' pre-bind functions. Until
then it can be abandoned whole. Once it is permitted, its binds go out and each ends by itself.
"""

import math

from msgspec import structs

from muster.framework import BindContext, Catalog, Framework, Hold, HoldKind, NodeRow, Plan
from muster.framework.guard import PluginError
from muster.framework.plans import grace_caps, victims_due
from muster.model.causes import Cause, Reason
from muster.model.evictions import EvictionCause, Grounds
from muster.model.steps import LockPodGroup, NominateNode, Step
from muster.state.admission.attempts import Attempt
from muster.state.binding import records
from muster.state.binding.evictions import Evictions, causes_of
from muster.state.binding.plan import BindingPlan
from muster.state.binding.turns import BindTurns
from muster.state.cache.amendments import Amendments
from muster.state.cache.holds import HoldCache
from muster.state.cache.nodes import NodeCache
from muster.state.cache.pods import PodCache
from muster.state.effects import AbandonPlan, BindPod, Emit, RecordFailure, ReportPod, RunStep
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.phases import HalfBound
from muster.state.queue.order import Urgency
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.timers import Timers

_LONGEST_SECONDS = 600.0  # kube-scheduler waits this long for volumes.

_OVERDUE = Cause(Reason.ERROR, "The pods could not be bound in time, and will be placed again.")
_OUTDATED = Cause(Reason.WAITING_FOR_MEMBERS, "The gang or its nodes changed before it was bound.")
_ROOM_TAKEN = Cause(Reason.WAITING_FOR_VICTIMS, "Another scheduler took the room that was freed.")
_OVERSTAYED = Cause(Reason.WAITING_FOR_VICTIMS, "A victim did not exit in time.")
_UNDELETABLE = Cause(Reason.WAITING_FOR_VICTIMS, "The API server refused to delete a victim.")
_OVERRUNS = Cause(Reason.WAITING_FOR_NODE, "By now it would overrun into a maintenance window.")
_TURN = Cause(Reason.WAITING_FOR_NODE, "Its node must first admit the pods bound to other cards.")


def expiry_of(plan: Plan, max_hold_seconds: float, now: float) -> float:
    return min(victims_due(plan, now) + _LONGEST_SECONDS, now + max_hold_seconds)


class BindingPlans:
    def __init__(
        self,
        framework: Framework,
        catalog: Catalog,
        pods: PodCache,
        nodes: NodeCache,
        holds: HoldCache,
        gangs: GangCache,
        queue: SchedulingQueue,
        evictions: Evictions,
        amendments: Amendments,
        emit: Emit,
    ) -> None:
        self.by_id: dict[str, BindingPlan] = {}
        self.preparing: dict[BindingPlan, None] = {}  # Those that wait for more than their claims.
        self._framework = framework
        self._catalog = catalog
        self._pods = pods
        self._nodes = nodes
        self._holds = holds
        self._gangs = gangs
        self._queue = queue
        self._evictions = evictions
        self._amendments = amendments
        self._emit = emit
        self._timers: Timers[str] = Timers()
        self.turns = BindTurns(pods, nodes, gangs, self.by_id, emit)
        # What has changed for the plans that are being prepared: anything, or only these.
        self._ask_again = False
        self._changed_nodes: set[str] = set()
        self._gone_victims: set[str] = set()

    @property
    def next_deadline(self) -> float:
        return self._timers.earliest

    def of(self, gang: Gang | None) -> BindingPlan | None:
        return self.by_id.get(gang.plan or "") if gang else None

    def binding(self, plan_id: str, uid: str) -> BindingPlan | None:
        plan = self.by_id.get(plan_id)
        return plan if plan and uid in plan.unbound else None

    def cause_of(self, gang: Gang, uid: str) -> Cause | None:
        """Why a pending member waits, or None if it is about to be bound."""
        if (plan := self.of(gang)) and uid in plan.unbound:
            return _TURN if uid in plan.unsent else plan.waiting
        return gang.cause_of(uid)

    def start(self, attempt: Attempt, proposed: Plan, plan_id: str, epoch: int, now: float) -> None:
        """Begin to carry out a plan whose places are held."""
        plan = self.by_id[plan_id] = BindingPlan(
            plan_id,
            list(attempt.gangs),
            {each.pod.uid: each for each in proposed.placements},
            records.write(attempt, proposed, plan_id, epoch),
            now,
            expiry_of(proposed, self._framework.max_hold_seconds, now),
        )
        self.preparing[plan] = None
        steps: list[Step] = [LockPodGroup(each.key, each.uid) for each in attempt.groups_to_lock]
        if proposed.victims:
            steps += self._await_victims(plan, proposed, now)
        for context in proposed.placements:
            steps += context.steps
            plan.claims_left |= bool(context.pod.devices)
        for gang, admitted in attempt.gangs.items():
            gang.start_plan(plan_id, admitted.status.pod_group, new_run=not admitted.status.counted)
            if gang.members.successes:  # A new run forgets some.
                self._gangs.refresh(gang)
            self._gangs.deactivate(gang)
        for step in dict.fromkeys(steps):
            plan.steps_left += 1
            self._emit(RunStep(plan_id, step))
        self._permit(plan, now)

    def finish_step(self, plan_id: str, error: str | None, now: float) -> None:
        if plan := self.by_id.get(plan_id):
            plan.steps_left -= 1
            if error is not None:
                self.abandon(plan, Cause(Reason.ERROR, error, topic="pre-bind"), now)
            elif not plan.steps_left:
                self._permit(plan, now)

    def note_change(self) -> None:
        """Something that any plan may wait for has changed."""
        self._ask_again = True

    def note_node_changed(self, node_name: str) -> None:
        self._changed_nodes.add(node_name)
        self.turns.note_change(node_name)

    def note_victim_gone(self, uid: str) -> None:
        self._gone_victims.add(uid)

    def note_gang_changed(self, gang: Gang, now: float) -> None:
        """A gang has changed in a way that may spoil a plan that is not permitted yet."""
        self._gangs.activate(gang)
        if (plan := self.of(gang)) and not plan.permitted:
            self.abandon(plan, _OUTDATED, now)

    def invalidate_holds_on(
        self, node_name: str, now: float, holds: list[Hold] | None = None
    ) -> None:
        """A node may no longer suit what is held on it. Only binds that have gone out go ahead.

        No cycle would make a replacement's hold again, so its gang's review checks it instead.
        """
        holds = self._holds.on(node_name) if holds is None else holds
        kept = HoldKind.BINDING, HoldKind.REPLACEMENT if self._nodes.row(node_name) else None
        self._holds.release([hold for hold in holds if hold.kind not in kept])
        for hold in holds:
            self.note_gang_changed(self._gangs[hold.owner], now)
        for uid, plan in self.turns.waiting_on(node_name):
            if uid in plan.unsent and not self._room_is_free(plan, node_name):
                self.unreserve(plan, uid, "its card or its node has gone", now)

    def note_undeletable(self, uids: set[str], now: float) -> None:
        for plan in [each for each in self.preparing if not uids.isdisjoint(each.victims)]:
            self.abandon(plan, _UNDELETABLE, now)

    def end_hold(self, hold: Hold, *, bound: bool, now: float) -> None:
        """The pod of a hold has been bound, or else deleted or moved to another gang."""
        uid, plan = hold.pod.uid, self.of(self._gangs[hold.owner])
        if plan and uid in plan.unbound and not bound:
            self.unreserve(plan, uid, "it was deleted or left its gang", now)
        elif plan and uid in plan.unbound:
            self._resolve(plan, uid)
        if held := self._holds.get(uid):
            self._holds.hand_over(held) if bound else self._holds.release([held])

    def unreserve(self, plan: BindingPlan, uid: str, error: str, now: float) -> None:
        """A pod of a permitted plan will not be bound by it."""
        context, hold = plan.unbound[uid], self._holds.get(uid)
        assert hold is not None
        gang = self._gangs[hold.owner]
        plan.failures[gang] = f"Binding {context.pod.name} to node {context.node} failed: {error}"
        gang.exclude(context.node, now)
        if plan.records[uid].peers:
            gang.fail_first_plan()
        starting = plan.records[uid].peers or isinstance(gang.health, HalfBound)
        if starting and self._nodes.row(hold.node):
            # Keep the place, or another gang would take it during the back-off.
            rank = hold.rank._replace(urgency=Urgency.HALF_BOUND)
            self._holds.replace([hold], [structs.replace(hold, kind=HoldKind.PARTIAL, rank=rank)])
        else:
            self._holds.release([hold])
        self._queue.back_off(gang.key, now)
        self._resolve(plan, uid)

    def abandon(self, plan: BindingPlan, cause: Cause, now: float) -> None:
        """Give up what is left of a plan."""
        self._emit(AbandonPlan(plan.id, cause))
        for uid, context in plan.unbound.items():
            gang = self._gangs[context.pod.gang_key]
            self.turns.note_change(context.node)
            if not self.turns.is_advertised(context):
                gang.exclude(context.node, now)
            if plan.permitted and plan.records[uid].peers:
                gang.fail_first_plan()
        plan.unsent.clear()
        for gang in plan.gangs:
            self._holds.release(self._holds.of(gang.key, HoldKind.BINDING))
            if cause.reason is Reason.ERROR:
                gang.wait_for(cause)
            # A plan's own steps can outdate it, so only the first retry is immediate.
            if cause.reason is Reason.ERROR or (cause is _OUTDATED and gang.wait.abandoned_plans):
                self._queue.back_off(gang.key, now)
            gang.abandon_plan()
            self._gangs.activate(gang)
        self._pods.remove_victims(plan.victims)
        for pod in filter(None, map(self._pods.get, plan.victims)):
            if spared := self._gangs.get(pod.gang_key):
                self._gangs.touch(spared)
        self._end(plan)

    def advance(self, now: float) -> None:
        """Act on the deadlines that have come, and on all that has been noted."""
        for plan_id in self._timers.take_due(now):
            if plan := self.by_id.get(plan_id):
                self._check_deadlines(plan, now)
        if self._ask_again or self._changed_nodes or self._gone_victims:
            for plan in self._take_concerned():
                self._permit(plan, now)
        while self.turns.changed_nodes:
            for uid, plan in self.turns.take_changed():
                self._send(plan, uid, now)

    def is_being_bound(self, hold: Hold) -> bool:
        """Whether a hold's pod is being bound, and can no longer be called back."""
        plan = self.of(self._gangs[hold.owner])
        return hold.kind is HoldKind.BINDING and plan is not None and plan.permitted

    def _await_victims(self, plan: BindingPlan, proposed: Plan, now: float) -> list[Step]:
        """Returns the steps that must come before any eviction."""
        plan.victims = [pod.uid for pod in proposed.victims]
        plan.victims_due, plan.grace_caps = victims_due(proposed, now), grace_caps(proposed)
        plan.causes = causes_of(proposed, plan.id, now)
        plan.evicts, plan.moves = True, bool(proposed.moves)
        self._pods.add_victims(plan.victims)
        return [
            NominateNode(each.pod.namespace, each.pod.name, each.pod.uid, each.node)
            for each in proposed.placements
            if each.pod.nominated != each.node
        ]

    def _take_concerned(self) -> list[BindingPlan]:
        everything, nodes, gone = self._ask_again, self._changed_nodes, self._gone_victims
        self._ask_again, self._changed_nodes, self._gone_victims = False, set(), set()
        holds = (hold for node in nodes for hold in self._holds.on(node))
        there = {self.of(self._gangs.get(hold.owner)) for hold in holds}
        return [
            plan
            for plan in self.preparing
            if everything or plan in there or not gone.isdisjoint(plan.victims)
        ]

    def _permit(self, plan: BindingPlan, now: float) -> None:
        """Hand out every bind of a plan, if nothing is left to wait for."""
        if self._nodes.has_windows and any(self._overruns(c, now) for c in plan.unbound.values()):
            self.abandon(plan, _OVERRUNS, now)
            return
        waiting = self._evict(plan, now) if plan.victims else None
        if plan.evicts and not waiting:
            if not self._room_is_free(plan):
                for gang in plan.gangs:
                    gang.waste_eviction(now)
                self.abandon(plan, _ROOM_TAKEN, now)
                return
            plan.evicts = False
        for context in () if waiting else plan.unbound.values():
            cause = self._pre_bind(context)
            if cause and cause.reason is Reason.ERROR:
                self._gangs[context.pod.gang_key].exclude(context.node, now)
                self.abandon(plan, cause, now)
                return
            waiting = waiting or cause
        if plan.claims_left and not (waiting or plan.steps_left):
            waiting = self._write_claims(plan, now)
            if waiting and waiting.reason is Reason.ERROR:
                self.abandon(plan, waiting, now)
                return
        if waiting and (plan.waiting is None or plan.waiting.key != waiting.key):
            plan.waiting_since = now
            for uid in plan.unbound:
                self._emit(ReportPod(uid))
            self._gangs.touch(plan.gangs[0])
        plan.waiting, plan.asked_at = waiting, now
        if not waiting and not plan.steps_left:
            plan.permitted = True
            self.preparing.pop(plan, None)
            for uid in plan.unbound:
                self._send(plan, uid, now)
        self._timers.set(plan.id, plan.next_deadline)

    def _overruns(self, context: BindContext, now: float) -> bool:
        row = self._nodes.row(context.node)
        return bool(row and now > self._framework.maintenance.last_start(context.pod, row.node))

    def _write_claims(self, plan: BindingPlan, now: float) -> Cause | None:
        """Claims are written last, so that none keeps its devices while a gang waits."""
        steps = self._amendments.prepare(plan.unbound.values(), now)
        if isinstance(steps, Cause):
            return steps
        del self.preparing[plan]
        plan.claims_left, plan.steps_left = False, len(steps)
        for step in steps:
            self._emit(RunStep(plan.id, step))
        return None

    def _pre_bind(self, context: BindContext) -> Cause | None:
        try:
            return self._framework.pre_bind(context, self._catalog)
        except PluginError as error:
            self._emit(RecordFailure(error))
            return error.cause

    def _evict(self, plan: BindingPlan, now: float) -> Cause | None:
        """Victims go only once the gang is nominated, so a restart finds what they went for."""
        remaining = [pod for pod in map(self._pods.get, plan.victims) if pod and not pod.finished]
        self._pods.remove_victims(set(plan.victims) - {pod.uid for pod in remaining})
        plan.victims = [pod.uid for pod in remaining]
        if not remaining:
            return None
        verb = "moved" if plan.moves else "evicted"
        if not plan.steps_left:
            self._evictions.evict(remaining, plan.causes, plan.grace_caps, now, moved=plan.moves)
        count = len(remaining)
        exits = f"1 {verb} pod exits" if count == 1 else f"{count} {verb} pods exit"
        return Cause(Reason.WAITING_FOR_VICTIMS, f"Its room is held while {exits}.", "victims")

    def _room_is_free(self, plan: BindingPlan, node: str | None = None) -> bool:
        """Whether a plan, or its part on one node, still fits beside what is or will be bound."""
        rows: dict[str, NodeRow] = {}
        for context in (each for each in plan.unbound.values() if node in (None, each.node)):
            row = rows.get(context.node)
            if row is None and (row := self._nodes.row(context.node)):
                soft = {uid for uid, hold in row.holds.items() if not self._has_room(hold, plan)}
                row = row.without_pods(soft)
            if row is None or not row.admits(context.pod):
                return False
            rows[context.node] = row.with_pod(context.pod)
        return True

    def _has_room(self, hold: Hold, besides: BindingPlan) -> bool:
        other = self.of(self._gangs[hold.owner]) if hold.kind is HoldKind.BINDING else None
        return other is not None and other is not besides and not other.evicts

    def _send(self, plan: BindingPlan, uid: str, now: float) -> None:
        context = plan.unbound[uid]
        if context.pod.cards and self.turns.must_wait(plan, context, now):
            return
        # The rest of the gang may be bound already, so only a window that has begun stops it.
        if plan.unsent.pop(uid, None) and self._nodes.is_in_window(context.node, now):
            self.unreserve(plan, uid, "the node's maintenance window has begun", now)
            return
        plan.sent.add(uid)
        if (ends := context.pod.ends) is not None:  # A declared run time counts from the bind.
            until = math.ceil(ends + now - plan.committed_at)
            plan.records[uid] = structs.replace(plan.records[uid], until=until)
        context.annotations = records.annotations_for(context, plan.records[uid])
        self._emit(BindPod(plan.id, context.pod, context.node, context.annotations))

    def _check_deadlines(self, plan: BindingPlan, now: float) -> None:
        if plan.waiting and now >= plan.wait_deadline:
            self.abandon(plan, _OVERSTAYED if plan.victims else plan.waiting, now)
        for uid in plan.overdue_turns(now):
            # To bind past the pods in its way could hand each the other's card, so they go.
            for pod in self.turns.in_the_way(plan.unbound[uid]):
                if pod.node and self._gangs.is_ours(pod) and not pod.terminating:
                    message = f"The kubelet of node {pod.node} did not admit it in time."
                    self._pods.delete(pod, message, EvictionCause(Grounds.NOT_ADMITTED, now))
            self.unreserve(plan, uid, "the node is not admitting the pods bound before it", now)
        if plan.id not in self.by_id:
            return
        if now >= plan.expires:
            self.abandon(plan, _OVERDUE, now)
        elif plan.permitted:
            self._timers.set(plan.id, plan.next_deadline)
        else:
            self._permit(plan, now)

    def _resolve(self, plan: BindingPlan, uid: str) -> None:
        self.turns.note_change(plan.unbound.pop(uid).node)
        plan.unsent.pop(uid, None)
        plan.sent.discard(uid)
        if plan.unbound:
            return
        self._end(plan)
        for gang in plan.gangs:
            if (message := plan.failures.get(gang)) is None:
                gang.end_wait()
                self._queue.reset_backoff(gang.key)
                continue
            if not gang.is_plain_pod:
                status = self._gangs.status(gang)
                bound = f"{status.counted} of {status.minimum} members bound"
                message = f"Gang {gang.key} has {bound}. {message}"
            gang.wait_for(Cause(Reason.ERROR, message, topic="bind"))
            self._gangs.activate(gang)

    def _end(self, plan: BindingPlan) -> None:
        """The plan's gangs leave the phase `Binding` at their review, after all events."""
        del self.by_id[plan.id]
        self.preparing.pop(plan, None)
        self._timers.set(plan.id)
        for gang in plan.gangs:
            self._gangs.touch(gang)
