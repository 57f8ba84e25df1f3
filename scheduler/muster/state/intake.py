"""How changes to pods, nodes, PodGroups and other objects enter the books."""

from msgspec import structs

from muster.framework import Change
from muster.model.catalog import DisruptionBudget, Entry, Job, Namespace, PriorityClass
from muster.model.causes import Cause, Reason
from muster.model.gangs import Dialect, GangKey, PodGroup
from muster.model.gpus import takes_cards
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.queues import Queue, QueueTree
from muster.model.quotas import ResourceQuota
from muster.state import delivery, late_binds, launches, promises, submissions, yielding
from muster.state.books import Books
from muster.state.effects import WarnNode
from muster.state.gang import Conduct, Gang
from muster.state.holds import Hold, HoldKind
from muster.state.members import Stage, stage_of

_OUTDATED = Cause(Reason.WAITING_FOR_MEMBERS, "The gang or its nodes changed before it was bound.")


def put_pod(books: Books, uid: str, pod: Pod | None, now: float) -> None:
    """Take in a new version of a pod, or None if it is gone."""
    old = books.pods.pop(uid, None)
    if pod and old and old.node and not pod.node:
        # The reply to a bind can overtake the watch, and a pod never loses its node.
        pod = structs.replace(pod, node=old.node, placement=old.placement, cards=old.cards)
    if pod and pod.node and pod.scheduler_name in books.scheduler_names:
        pod = _enrolled(books, pod)
    if pod and (pod.membership or not pod.finished):
        books.pods[uid] = pod
    else:
        pod = None

    if pod is None or pod.terminating or pod.finished:
        books.released.discard(uid)
    if pod and pod.node and pod.terminating and not pod.finished:
        books.terminating.add(uid)
    else:
        books.terminating.discard(uid)
    if old and old.node and (pod is None or pod.finished):
        yielding.note_drain(books, old.node)
        books.recheck_launches |= any(each.victims for each in books.launches.values())
    if old and old.node in books.turns:
        books.stirred.add(old.node)

    if books.units.promises:
        promises.note_pod(books, old, pod, now)

    hold = books.holds.get(uid)
    as_planned = bool(hold and hold.kind is HoldKind.BINDING and pod and pod.node)
    before, after = _gang_of(books, old), _gang_of(books, pod)
    if before and before is not after:
        _put_member(books, before, old, None, as_planned, now)
    if after:
        _put_member(books, after, old if before is after else None, pod, as_planned, now)
    if hold and not (pod and before is after and stage_of(pod) is Stage.PENDING):
        _end_hold(books, hold, pod, now)

    if pod and pod.node and not pod.finished:
        books.ledger.charge(pod, pod.node)
        if not as_planned and not (old and old.node) and any(map(takes_cards, pod.requests)):
            _recheck_cards(books, pod.node, now)
        if (record := pod.placement) and old and books.epoch is not None:
            ours = as_planned and hold and hold.node == pod.node and record.epoch == books.epoch
            if not ours and record != old.placement:
                books.late.add(uid)
    elif not books.holds.get(uid):
        books.ledger.release(uid)


def put_node(books: Books, node: Node, now: float) -> None:
    old = books.ledger.row(node.name)
    change = books.ledger.put_node(node)
    shrunk = old and any(node.allocatable.get(k, 0) < v for k, v in old.node.allocatable.items())
    recarded = node.cards != (old.node.cards if old else None)
    if shrunk or recarded or change & (Change.NODE_LABELS | Change.NODE_TAINTS):
        _vacate(books, node.name, now)
    if change:
        submissions.note_cards(books)
    if recarded:
        _warn_about(books, node)
    if node.cards and change:
        books.stirred.add(node.name)
        books.recheck_launches = True


def remove_node(books: Books, name: str, now: float) -> None:
    _vacate(books, name, now)
    books.ledger.remove_node(name)
    submissions.note_cards(books)


def put_pod_group(books: Books, key: GangKey, group: PodGroup | None, now: float) -> None:
    owner = books.gangs[key]
    old, owner.pod_group = owner.pod_group, group
    replaced = old is not None and (group is None or group.uid != old.uid)
    if replaced:
        owner.claimed = False
        submissions.forget(books, key)
    changed = _terms(old) != _terms(group)
    for gang in books.gangs.namesakes(key.namespace, key.name):
        if gang is owner or gang.key.dialect is Dialect.MUSTER:
            books.gangs.touch(gang)
            if changed:
                _unsettle(books, gang, now)
            if replaced:
                gang.conduct.started = False


def put_entry(books: Books, kind: type[Entry], key: str, entry: Entry | None, now: float) -> None:
    if not books.catalog.store(kind, key, entry):
        return
    books.gangs.activate_followers((kind, key))
    books.ledger.changes |= (
        Change.NAMESPACE if kind is Namespace else books.framework.change_for(kind)
    )
    books.recheck_launches = True
    if kind in (Queue, DisruptionBudget):
        books.ledger.changes |= Change.QUOTA
    books.requeue_pods |= kind is Queue
    books.units.redescribe |= kind in (Queue, PriorityClass)
    if kind is ResourceQuota:
        _index_quota(books, key)
    elif kind is Job and books.epoch is not None:
        submissions.put_job(books, key, books.catalog.of(Job).get(key), now)


def catch_up(books: Books, now: float) -> None:
    """The work that many events share, done once for all of them."""
    if books.requeue_pods:
        books.requeue_pods = False
        books.ledger.accounts.tree = QueueTree(books.catalog.of(Queue))
        for pod in [pod for pod in books.pods.values() if pod.queue and not pod.placement]:
            put_pod(books, pod.uid, pod, now)
        # A gang's queue, and so the line that it waits in, may be another one now.
        for gang in books.gangs:
            if gang.members.pending or gang.pod_group:
                books.gangs.activate(gang)
    if books.late:
        late_binds.judge(books, now)
    while books.turns_to_recheck:
        node = books.turns_to_recheck.pop()
        for uid, launch in list(books.turns.get(node, {}).items()):
            waits = launch.id in books.launches and uid in launch.unsent
            if waits and not delivery.room_is_free(books, launch, node):
                launches.unreserve(books, launch, uid, "its card or its node has gone", now)
    if books.recheck_launches:
        books.recheck_launches = False
        for launch in [each for each in books.launches.values() if not each.permitted]:
            launches.permit(books, launch, now)
    if books.next_tick is not None and now >= books.next_tick:
        books.next_tick = None
        books.ledger.changes |= Change.QUOTA


def change_leadership(books: Books, epoch: int | None, now: float) -> None:
    """Drop every decision. What a leader needs, it works out again from the objects."""
    books.epoch = epoch
    books.holds.release(books.holds.all())
    books.launches.clear()
    books.turns.clear()
    books.signalled.clear()
    books.requeue_pods = True  # Their PodGroups may have come after them.
    books.released.clear()
    books.effects.clear()
    books.late.clear()
    if epoch is not None:
        late_binds.recall(books, now)
    for row in books.ledger.rows:
        _warn_about(books, row.node)
    for gang in books.gangs:
        gang.conduct = Conduct()
        books.queue.remove(gang.key)
        books.timers.set(gang.key, None)
        books.gangs.touch(gang)
    books.ledger.accounts.tree = QueueTree(books.catalog.of(Queue))
    submissions.rebuild(books, now)


def _index_quota(books: Books, key: str) -> None:
    namespace, units = key.partition("/")[0], books.units
    quotas = books.quotas.setdefault(namespace, {})
    old, new = quotas.pop(key, None), books.catalog.of(ResourceQuota).get(key)
    if new:
        quotas[key] = new
    elif not quotas:
        del books.quotas[namespace]
    units.namespaces.add(namespace)
    if not (old and new and (old.hard, old.selector) == (new.hard, new.selector)):
        for ticket in list(units.aside.get(namespace, ())):
            units.refresh(ticket)


def _enrolled(books: Books, pod: Pod) -> Pod:
    """A bound pod of ours, with its queue and its promises, from its record if it has one."""
    if record := pod.placement:
        return structs.replace(
            pod,
            queue=record.queue,
            priority=pod.priority if record.priority is None else record.priority,
            ends=record.until,
            backfilled=record.backfill,
        )
    gang = books.gangs.get(pod.gang_key) if pod.membership else None
    group = books.gangs.pod_group_of(gang) if gang else None
    spec = group.spec.over(pod.settings) if group else pod.settings
    runtime = min(filter(None, (spec.max_runtime, pod.deadline_seconds)), default=None)
    return structs.replace(
        pod,
        queue=spec.queue or books.ledger.accounts.tree.assigned(pod.namespace),
        ends=None if runtime is None else (pod.started_at or pod.created) + runtime,
    )


def _warn_about(books: Books, node: Node) -> None:
    if node.cards and node.cards.problem and books.epoch is not None:
        message = f"Muster places no GPU pods here: {node.cards.problem}."
        books.effects.append(WarnNode(node.name, message))


def _recheck_cards(books: Books, node_name: str, now: float) -> None:
    """Someone else has bound a GPU pod, which may be on a card that we hold."""
    if (row := books.ledger.row(node_name)) and row.cards:
        _vacate(books, node_name, now)


def _gang_of(books: Books, pod: Pod | None) -> Gang | None:
    if pod is None:
        return None
    if pod.membership or (not pod.node and pod.scheduler_name in books.scheduler_names):
        return books.gangs[pod.gang_key]
    return None


def _put_member(
    books: Books, gang: Gang, old: Pod | None, new: Pod | None, as_planned: bool, now: float
) -> None:
    pod = new or old
    assert pod is not None
    if pod.scheduler_name in books.scheduler_names:
        gang.members.replace(old, new)
    elif new:
        gang.foreign.add(pod.uid)
    else:
        gang.foreign.discard(pod.uid)

    conduct = gang.conduct
    if new is None:
        conduct.rounds.pop(pod.uid, None)
    elif new.rejected and not (old and old.rejected):
        launches.shun(gang, new.node, now)
    if pod.uid not in gang.members.pending:
        conduct.untold.discard(pod.uid)
    elif old is None or old.gated:
        conduct.untold.add(pod.uid)

    books.gangs.touch(gang)
    if old is None:
        books.gangs.activate(gang)
    elif not as_planned and (new is None or _asks(old) != _asks(new)):
        _unsettle(books, gang, now)
    if (old is None or new is None) and pod.membership:
        for namesake in books.gangs.namesakes(gang.key.namespace, gang.key.name):
            books.gangs.touch(namesake)  # Whose the PodGroup is depends on who has pods.


def _unsettle(books: Books, gang: Gang, now: float) -> None:
    """A gang has changed in a way that may spoil a plan that is not being bound yet."""
    books.gangs.activate(gang)
    if (launch := gang.conduct.launch) and not launch.permitted:
        launches.abandon(books, launch, _OUTDATED, now)


def _end_hold(books: Books, hold: Hold, pod: Pod | None, now: float) -> None:
    uid = hold.pod.uid
    launch = books.gangs[hold.owner].conduct.launch
    if launch and uid in launch.unbound:
        if pod and pod.node:
            launches.post_bind(books, launch, uid)
        else:
            launches.unreserve(books, launch, uid, "it was deleted or left its gang", now)
    books.holds.forget(uid)


def _vacate(books: Books, node_name: str, now: float) -> None:
    """A node may no longer suit what is held on it. Only plans that are being bound go ahead."""
    holds = books.holds.on(node_name)
    books.holds.release(hold for hold in holds if hold.kind is not HoldKind.BINDING)
    for hold in holds:
        _unsettle(books, books.gangs[hold.owner], now)
    books.turns_to_recheck.add(node_name)


def _asks(pod: Pod) -> tuple[object, ...]:
    """What an attempt depends on. Above all, writing a pod's condition must not wake its gang."""
    stage = stage_of(pod)
    if stage is not Stage.PENDING:
        return stage, pod.membership
    return stage, pod.membership, pod.shape, pod.labels, pod.annotations, pod.owners


def _terms(group: PodGroup | None) -> tuple[object, ...] | None:
    return (group.uid, group.spec, group.deadline, group.timed_out) if group else None
