"""What becomes of a gang that has bound members but lacks its quorum.

It is half-bound if a pod of the plan that was to start it provably never got bound. Finishing it
then comes before all other work, and if that fails for the wait time, it is released. Any other
such gang is damaged: its replacements come next in line, and it is released only under
`repair-timeout`. When in doubt a gang is damaged, so that a restart never costs a running job.
"""

from muster.model.gangs import MatchPolicy
from muster.model.placements import fingerprint
from muster.model.pods import Pod
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import WAITING
from muster.state.members import Stage
from muster.state.quorum import Standing, standing_of


def diagnose(books: Books, gang: Gang, standing: Standing, now: float) -> None:
    """Decide whether a gang with no binds in flight is new, whole, half-bound or damaged."""
    conduct = gang.conduct
    if standing.minimum is None:
        conduct.below_quorum_since = None
        return
    if standing.counted and standing.quorate:
        conduct.started, conduct.stranded_by = True, ""
    elif conduct.started:
        keeps = standing.spec.match_policy is MatchPolicy.ONCE_SATISFIED
        conduct.started = keeps or standing.counted > 0
    else:
        conduct.stranded_by = conduct.stranded_by or proof(books, gang, standing)
        if conduct.stranded_by and not survivors(books, gang, standing, conduct.stranded_by):
            conduct.stranded_by = ""
        conduct.started = standing.counted > 0 and not conduct.stranded_by

    if not (conduct.stranded_by or (gang.members.bound and not standing.quorate)):
        conduct.below_quorum_since = None
    elif conduct.below_quorum_since is None:
        conduct.below_quorum_since = now


def release_time(gang: Gang, standing: Standing) -> float | None:
    since = gang.conduct.below_quorum_since
    patience = standing.wait_seconds if gang.conduct.stranded_by else standing.spec.repair_seconds
    return None if since is None or patience is None else since + patience


def release(books: Books, gang: Gang, standing: Standing) -> None:
    """Delete the bound members, so that their room is free and their owner can start afresh."""
    if gang.conduct.stranded_by:
        why = "the rest could not be bound within its wait time"
    else:
        why = "it was not repaired within its muster.dev/repair-timeout"
    message = f"Gang {gang.key} had {standing.counted} of {standing.minimum} members, and {why}."
    for pod in survivors(books, gang, standing, gang.conduct.stranded_by):
        books.release(pod, message)
    books.holds.release(books.holds.of(gang.key, *WAITING))


def proof(books: Books, gang: Gang, standing: Standing) -> str:
    """The first plan, if any, whose bound pods name one of this gang's pending pods as a peer."""
    members = gang.members
    ever_bound = sum(map(members.count, (Stage.FAILED, Stage.TERMINATING))) + standing.counted
    if not members.pending or (members.bound and ever_bound >= (standing.minimum or 0)):
        return ""  # It may have been whole once, through members that its first plan lacked.
    records = [pod.placement for pod in _bound_in_group(books, gang, standing) if pod.placement]
    if not records:
        return ""
    pending = set(map(fingerprint, members.pending))
    return next((each.plan for each in records if not pending.isdisjoint(each.peers)), "")


def survivors(books: Books, gang: Gang, standing: Standing, plan: str) -> list[Pod]:
    """Its own bound members, and those that its siblings got from its first plan, if given."""
    return [
        pod
        for pod in _bound_in_group(books, gang, standing)
        if pod.uid in gang.members.bound or (plan and pod.placement and pod.placement.plan == plan)
    ]


def _bound_in_group(books: Books, gang: Gang, standing: Standing) -> list[Pod]:
    group, unvisited = {gang: None}, [(gang, standing)]
    while unvisited:
        member, its_standing = unvisited.pop()
        for gang_id in its_standing.spec.gang_group or ():
            sibling = books.gangs.named(gang_id, member.key.dialect)
            if sibling is None or sibling in group:
                continue
            theirs = standing_of(books, sibling)
            agreed = str(member.key) in (theirs.spec.gang_group or ())
            if agreed or sibling.key.namespace == member.key.namespace:
                group[sibling] = None
                unvisited.append((sibling, theirs))
    return [pod for member in group for pod in member.members.bound.values()]
