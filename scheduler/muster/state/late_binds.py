"""Binds that land after their room was given to others, and the repair of what they overcommit.

A Lease does not fence, so a deposed leader's binds can still land. So can one of ours that a
gateway reported as failed. A late pod that fits stays. One that does not is deleted, and so is the
rest of its gang unless that can do without it: work that was placed in good order never pays.
"""

from datetime import UTC, datetime

from muster.framework import NodeRow
from muster.model.causes import Cause, Reason
from muster.model.pods import Pod
from muster.state import health, launches
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import Hold, HoldKind
from muster.state.quorum import standing_of

_OVERTAKEN = Cause(Reason.WAITING_FOR_QUOTA, "An earlier bind landed late and took its room.")
# A pod that has run for longer is left alone: a lowered limit is then the likelier cause.
_RECALL_SECONDS = 600


def recall(books: Books, now: float) -> None:
    """Find the late binds that the last leader may not have lived to judge.

    The API server's own times show them: each was bound after a pod of a later epoch.
    """
    since = datetime.fromtimestamp(max(now - _RECALL_SECONDS, 0), UTC).isoformat()
    recent: dict[int, list[Pod]] = {}
    for pod in books.pods.values():
        if pod.placement and pod.bound_at > since and pod.placement.epoch <= (books.epoch or 0):
            recent.setdefault(pod.placement.epoch, []).append(pod)
    first_of_later = ""
    for _, pods in sorted(recent.items(), reverse=True):
        books.late.update(pod.uid for pod in pods if "" < first_of_later < pod.bound_at)
        first_of_later = min(filter(None, (first_of_later, *(pod.bound_at for pod in pods))))


def judge(books: Books, now: float) -> None:
    for uid in sorted(books.late):
        pod = books.pods.get(uid)
        if pod and pod.queue and _stays(books, pod):
            gang = books.gangs.get(pod.gang_key) if pod.membership else None
            if gang and (launch := gang.conduct.launch) and not launch.permitted:
                launches.abandon(books, launch, _OVERTAKEN, now)
            if gang and gang.conduct.launch:
                continue  # Binds in flight cannot be called back, so first see what they come to.
            _make_way(books, pod, now)
            if why := _overcommit(books, pod) or _stranding(books, gang, pod):
                _take_back(books, gang, pod, why)
        books.late.discard(uid)


def _make_way(books: Books, pod: Pod, now: float) -> None:
    """Give up the plans that did not reckon with this pod, if none of their binds has gone out."""
    accounts = books.ledger.accounts
    over = [each.queue for each in accounts.ceilings(pod.queue) if each.used > each.bound]
    queues = {name for queue in over for name in accounts.tree.subtree(queue)}
    for launch in [each for each in books.launches.values() if not each.permitted]:
        if any(c.node == pod.node or c.pod.queue in queues for c in launch.unbound.values()):
            launches.abandon(books, launch, _OVERTAKEN, now)


def _overcommit(books: Books, pod: Pod) -> str | None:
    if row := books.ledger.row(pod.node):
        others = tuple(each for each in row.pods if each.uid != pod.uid and _stays(books, each))
        if not NodeRow.of(row.node, others).admits(pod):
            return f"node {pod.node} no longer had room for it"
    accounts = books.ledger.accounts
    cost = accounts.charges(pod.queue)[pod.uid].cost
    if not any(each.used > each.bound for each in accounts.ceilings(pod.queue)):
        return None
    credits = [
        (queue, charge.cost, 1)
        for queue in accounts.tree.subtree(accounts.tree.path(pod.queue)[-1].key)
        for uid, charge in accounts.charges(queue).items()
        if uid == pod.uid or not _stays(books, charge.pod)
    ]
    for ceiling in accounts.ceilings(pod.queue, credits=credits):
        if ceiling.excess(cost):
            return f"the limit of queue {ceiling.queue} no longer had room for it"
    return None


def _stranding(books: Books, gang: Gang | None, pod: Pod) -> str | None:
    """A pod of a first plan can land when the others have been taken back already."""
    if gang is None or not (pod.placement and pod.placement.peers):
        return None
    standing = standing_of(books, gang)
    if standing.counted - _leaving(books, gang) >= pod.placement.quorum:
        return None
    if not _leaving(books, gang) and health.proof(books, gang, standing):
        return None  # It is half-bound, and will be finished or released as such.
    return None if gang.conduct.started else "the rest of its plan had gone"


def _take_back(books: Books, gang: Gang | None, pod: Pod, why: str) -> None:
    message = f"Pod {pod} was bound late, when {why}."
    record = pod.placement
    # A replacement's gang ran without it before, and is merely damaged again.
    if gang and record and record.peers:
        standing = standing_of(books, gang)
        left = standing.counted - _leaving(books, gang) - 1
        if left < record.quorum or pod.leads or standing.spec.role_minimums:
            for member in health.survivors(books, gang, standing, record.plan):
                if member.uid != pod.uid:
                    books.release(member, message)
    # It goes last, so that a leader who takes over midway still finds the overcommit.
    books.release(pod, message)


def _leaving(books: Books, gang: Gang) -> int:
    return len(books.released & gang.members.bound.keys())


def _stays(books: Books, pod: Pod) -> bool:
    """Whether a pod is, or is about to be, on its node for good."""
    if hold := books.holds.get(pod.uid):
        return _is_being_bound(books, hold)
    return not (pod.terminating or pod.finished or pod.uid in books.released)


def _is_being_bound(books: Books, hold: Hold) -> bool:
    launch = books.gangs[hold.owner].conduct.launch
    return hold.kind is HoldKind.BINDING and launch is not None and launch.permitted
