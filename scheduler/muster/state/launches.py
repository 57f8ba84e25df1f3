"""From commit to bound. No pod of a plan is bound until all of them are ready to be."""

import math

from msgspec import structs

from muster.framework import BindContext, Plan
from muster.framework.guard import PluginError
from muster.model.causes import Cause, Reason
from muster.model.gangs import Dialect
from muster.model.placements import (
    CARDS,
    PLACEMENT,
    SAFE_TO_EVICT,
    TRACE_ID,
    VERSION,
    Placement,
    fingerprint,
)
from muster.model.profiles import requested_profiles
from muster.model.steps import LockPodGroup, NominateNode
from muster.state import delivery, evictions
from muster.state.attempts import Urgency
from muster.state.books import Books
from muster.state.effects import AbandonPlan, BindPod, RecordFailure, ReportPod, RunStep
from muster.state.gang import Gang, Launch
from muster.state.holds import HoldKind
from muster.state.occupancy import OVERSTAY_SECONDS
from muster.state.quorum import Standing, standing_of

# kube-scheduler waits this long for volumes.
_LONGEST_LAUNCH_SECONDS = 600.0
_SHUN_SECONDS = 60.0
_STALL_SECONDS = 120.0
_ADVERTISING_SECONDS = 45.0  # A kubelet reports its resources every ten seconds.
_PEERS = 8


def launch_expiry(books: Books, plan: Plan, now: float) -> float:
    longest = _LONGEST_LAUNCH_SECONDS + _victims_due(plan, now) - now
    return now + min(longest, books.framework.max_hold_seconds)


def _victims_due(plan: Plan, now: float) -> float:
    ends = (pod.deleted_at or now + pod.grace_seconds for pod in plan.victims)
    return max((end + OVERSTAY_SECONDS for end in ends), default=now)


def launch(
    books: Books, circle: dict[Gang, Standing], plan: Plan, plan_id: str, now: float
) -> None:
    """Begin to carry out a plan whose places are held."""
    groups = (standing.pod_group for standing in circle.values())
    steps = [
        *(LockPodGroup(group.key, group.uid) for group in groups if group and group.needs_lock),
        *(
            NominateNode(each.pod.namespace, each.pod.name, each.pod.uid, each.node)
            for each in plan.placements
            if plan.victims and each.pod.nominated != each.node
        ),
        *dict.fromkeys(step for context in plan.placements for step in context.steps),
    ]
    books.launches[plan_id] = started = Launch(
        plan_id,
        list(circle),
        {context.pod.uid: context for context in plan.placements},
        _records(books, circle, plan, plan_id, now),
        launch_expiry(books, plan, now),
        len(steps),
        now,
        dict.fromkeys(pod.uid for pod in plan.victims),
        _victims_due(plan, now),
        evicts=bool(plan.victims),
    )
    for gang in circle:
        gang.conduct.launch, gang.conduct.due = started, False
        gang.wait_for(None)
        books.queue.remove(gang.key)
    books.effects += (RunStep(plan_id, step) for step in steps)
    permit(books, started, now)


def permit(books: Books, launch: Launch, now: float) -> None:
    """Hand out every bind of a plan, if nothing is left to wait for."""
    if launch.permitted:
        return
    waiting = evictions.awaited_victims(books, launch)
    if launch.evicts and not waiting:
        if not delivery.room_is_free(books, launch):
            evictions.pause(launch, now)
            abandon(books, launch, evictions.ROOM_TAKEN, now)
            return
        launch.evicts = False
    for context in () if waiting else launch.unbound.values():
        try:
            cause = books.framework.pre_bind(context, books.catalog)
        except PluginError as error:
            books.effects.append(RecordFailure(error))
            cause = error.cause
        if cause and cause.reason is Reason.ERROR:
            shun(books.gangs[context.pod.gang_key], context.node, now)
            abandon(books, launch, cause, now)
            return
        waiting = waiting or cause
    if waiting and (launch.waiting is None or launch.waiting.key != waiting.key):
        books.effects += map(ReportPod, launch.unbound)
        launch.waiting_since = now
        books.gangs.touch(launch.gangs[0])  # To set its timer.
    launch.waiting = waiting
    if not waiting and not launch.steps_left:
        launch.permitted = True
        launch.unsent = dict.fromkeys(launch.unbound, now)
        for uid in launch.unbound:
            _send(books, launch, uid)
        if launch.unsent:
            books.gangs.touch(launch.gangs[0])  # To set its timer.


def take_turns(books: Books, node: str) -> None:
    """Something has happened on a node: hand out the binds that were waiting for it."""
    for uid, launch in books.turns.pop(node, {}).items():
        if launch.id in books.launches and uid in launch.unbound:
            _send(books, launch, uid)


def stall_time(launch: Launch) -> float | None:
    if launch.victims:
        return launch.victims_due
    if launch.waiting and launch.waiting.reason is Reason.WAITING_FOR_NODE:
        return launch.waiting_since + _ADVERTISING_SECONDS
    return min(launch.unsent.values()) + _STALL_SECONDS if launch.unsent else None


def give_up_stalled(books: Books, launch: Launch, now: float) -> None:
    """Fail the binds that a node has kept waiting too long.

    The pods in their way are deleted. To bind past one could hand each the other's card.
    """
    if not launch.permitted and launch.waiting and now >= (stall_time(launch) or math.inf):
        abandon(books, launch, evictions.OVERSTAYED if launch.victims else launch.waiting, now)
    for uid in [uid for uid, since in launch.unsent.items() if now >= since + _STALL_SECONDS]:
        context = launch.unbound[uid]
        for pod in delivery.pods_in_the_way(books, context):
            if pod.node and pod.scheduler_name in books.scheduler_names and not pod.terminating:
                books.release(pod, f"The kubelet of node {pod.node} did not admit it in time.")
        unreserve(books, launch, uid, "the node is not admitting the pods bound before it", now)


def _send(books: Books, launch: Launch, uid: str) -> None:
    context = launch.unbound[uid]
    in_the_way = frozenset(pod.uid for pod in delivery.pods_in_the_way(books, context))
    if in_the_way or delivery.unadvertised(books, context):
        if uid not in launch.behind:
            books.effects.append(ReportPod(uid))
        if launch.behind.get(uid) != in_the_way:  # The kubelet is getting on with it.
            launch.behind[uid], launch.unsent[uid] = in_the_way, books.ledger.accounts.now
        books.turns.setdefault(context.node, {})[uid] = launch
    else:
        del launch.unsent[uid]
        if (ends := context.pod.ends) is not None:  # Its promise runs from now.
            until = math.ceil(ends + books.ledger.accounts.now - launch.at)
            launch.records[uid] = structs.replace(launch.records[uid], until=until)
        books.effects.append(_bind(launch, context))


def finish_step(books: Books, launch: Launch, error: str | None, now: float) -> None:
    launch.steps_left -= 1
    if error is not None:
        abandon(books, launch, Cause(Reason.ERROR, error, topic="pre-bind"), now)
    elif not launch.steps_left:
        permit(books, launch, now)


def post_bind(books: Books, launch: Launch, uid: str) -> None:
    """A pod is bound, and its hold has become its charge."""
    books.holds.forget(uid)
    _resolve(books, launch, uid)


def unreserve(books: Books, launch: Launch, uid: str, error: str, now: float) -> None:
    """A pod of a permitted plan will not be bound by it."""
    context = launch.unbound[uid]
    gang = books.gangs[context.pod.gang_key]
    launch.failures[gang] = f"Binding {context.pod.name} to node {context.node} failed: {error}"
    shun(gang, context.node, now)
    hold = books.holds.get(uid)
    assert hold is not None
    if launch.records[uid].peers:
        gang.conduct.stranded_by = gang.conduct.stranded_by or launch.id
    if gang.conduct.stranded_by and books.ledger.row(hold.node):
        # Keep the place, or another gang would take it during the back-off.
        rank = (Urgency.HALF_BOUND, *hold.rank[1:])
        books.holds.take(structs.replace(hold, kind=HoldKind.PARTIAL, rank=rank))
    else:
        books.holds.release([hold])
    if now >= gang.conduct.not_before:
        gang.back_off(now)
    _resolve(books, launch, uid)


def abandon(books: Books, launch: Launch, cause: Cause, now: float) -> None:
    """Give up what is left of a plan."""
    books.effects.append(AbandonPlan(launch.id, cause))
    for uid, context in launch.unbound.items():
        books.stirred.add(context.node)
        if delivery.unadvertised(books, context):
            shun(books.gangs[context.pod.gang_key], context.node, now)
        if launch.permitted and launch.records[uid].peers:
            conduct = books.gangs[context.pod.gang_key].conduct
            conduct.stranded_by = conduct.stranded_by or launch.id
    for gang in launch.gangs:
        books.holds.release(books.holds.of(gang.key, HoldKind.BINDING))
        if cause.reason is Reason.ERROR:
            gang.wait_for(cause)
            gang.back_off(now)
        books.gangs.activate(gang)
    for pod in filter(None, map(books.pods.get, launch.victims)):
        if spared := books.gangs.get(pod.gang_key):
            books.gangs.touch(spared)
    _end(books, launch)


def shun(gang: Gang, node: str, now: float) -> None:
    """Make a node that has failed this gang its last choice for a while."""
    shunned = {name: until for name, until in gang.conduct.shunned.items() if now < until}
    gang.conduct.shunned = shunned | {node: now + _SHUN_SECONDS}


def _resolve(books: Books, launch: Launch, uid: str) -> None:
    books.stirred.add(launch.unbound.pop(uid).node)
    launch.unsent.pop(uid, None)
    if launch.unbound:
        return
    _end(books, launch)
    for gang in launch.gangs:
        if gang not in launch.failures:
            gang.conduct.failures = gang.conduct.stalls = gang.conduct.wasted_evictions = 0
            gang.conduct.waiting_since = 0.0
            continue
        message = launch.failures[gang]
        if gang.key.dialect is not Dialect.NONE:
            standing = standing_of(books, gang)
            bound = f"{standing.counted} of {standing.minimum} members bound"
            message = f"Gang {gang.key} has {bound}. {message}"
        gang.wait_for(Cause(Reason.ERROR, message, topic="bind"))
        books.gangs.activate(gang)


def _end(books: Books, launch: Launch) -> None:
    del books.launches[launch.id]
    for gang in launch.gangs:
        gang.conduct.launch = None
        books.gangs.touch(gang)
        books.gangs.activate_followers(str(gang.key))


def _records(
    books: Books, circle: dict[Gang, Standing], plan: Plan, plan_id: str, now: float
) -> dict[str, Placement]:
    assert books.epoch is not None
    members: dict[Gang, list[str]] = {gang: [] for gang in circle}
    for context in plan.placements:
        members[books.gangs[context.pod.gang_key]].append(context.pod.uid)
    ring = [
        uid
        for gang, standing in circle.items()
        if gang.key.dialect is not Dialect.NONE and not gang.conduct.started
        for uid in members[gang][: max(standing.needed, sum(standing.roles_needed.values()))]
    ]
    prints = [fingerprint(uid) for uid in ring] * 2
    places = {uid: at for at, uid in enumerate(ring)}
    pods = {context.pod.uid: context.pod for context in plan.placements}
    records = {}
    for gang, standing in circle.items():
        for uid in members[gang]:
            # A member above the quorum is outside the ring, but names a part of it all the same.
            after = places.get(uid, -1) + 1
            records[uid] = Placement(
                plan=plan_id,
                epoch=books.epoch,
                at=gang.record.at if gang.record else int(now),
                version=VERSION,
                queue=pods[uid].queue,
                priority=None
                if pods[uid].priority == books.pods[uid].priority
                else pods[uid].priority,
                backfill=plan.backfills,
                run="" if gang.key.dialect is Dialect.NONE else standing.run or plan_id,
                quorum=standing.minimum or 1,
                peers=tuple(prints[after : after + min(len(ring), _PEERS)]),
            )
    return records


def _bind(launch: Launch, context: BindContext) -> BindPod:
    pod = context.pod
    annotations = context.annotations = context.annotations | {
        TRACE_ID: launch.id,
        PLACEMENT: launch.records[pod.uid].dump(),
    }
    if pod.cards:
        annotations[CARDS] = ",".join(pod.cards)
    # An autoscaler can move neither a gang nor a slice, since it simulates with the stock rules.
    if (
        pod.membership or requested_profiles(pod.requests)
    ) and SAFE_TO_EVICT not in pod.annotations:
        annotations[SAFE_TO_EVICT] = "false"
    return BindPod(launch.id, pod, context.node, annotations)
