"""Which of the room that other gangs hold while they wait, a gang may use."""

from muster.framework import Change, Demand, SchedulingContext
from muster.framework.coordinator import QueueUnit
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import Hold, Purpose, Rank


def to(books: Books, circle: list[Gang], rank: Rank, unit: QueueUnit) -> list[Hold]:
    """The holds that give way to a gang, the worst-ranked first."""
    holds: list[Hold] = []
    if not books.holds.any_waiting:
        return holds
    # Room is set aside on top of what is there, and must not keep a gang from what it holds.
    firm = (books.holds.of(gang.key, Purpose.GATHERING, Purpose.RESERVED) for gang in circle)
    own_nodes = {hold.node for some in firm for hold in some}
    for purpose in (Purpose.GATHERING, Purpose.RESERVED, Purpose.SET_ASIDE):
        for key, table in books.holds.owners(purpose).items():
            owner, theirs = books.gangs[key], next(iter(table.values())).rank
            if owner not in circle and _gives_way(
                books, owner, theirs, purpose, circle[0], rank, unit
            ):
                holds += table.values()
            elif own_nodes and purpose is Purpose.SET_ASIDE and owner not in circle:
                holds += (hold for hold in table.values() if hold.node in own_nodes)
    return sorted(holds, key=lambda hold: hold.rank, reverse=True)


def for_backfill(
    books: Books, circle: list[Gang], demands: tuple[Demand, ...], yielding: list[Hold]
) -> list[Hold]:
    """Room that is set aside for a time by which every one of these pods will have ended."""
    owners = books.holds.owners(Purpose.SET_ASIDE)
    if not owners or any(each.reserve or not each.preemptible for each in demands):
        return []
    ends = [pod.ends for demand in demands for pod in demand.pods]
    if not ends or None in ends:
        return []
    last = max(filter(None, ends))
    excluded = {*(gang.key for gang in circle), *(hold.owner for hold in yielding)}
    return [
        hold
        for key, table in owners.items()
        if key not in excluded
        and (aside := books.gangs[key].conduct.aside)
        and last <= (aside.likely_start(books.ledger.accounts.now) or 0)
        for hold in table.values()
    ]


def describe_set_asides(
    books: Books, context: SchedulingContext, circle: list[Gang], yielding: list[Hold]
) -> None:
    """Only the head of each tenant's line has room set aside."""
    owners = books.holds.owners(Purpose.SET_ASIDE)
    if not owners:
        return
    excluded = {*(gang.key for gang in circle), *(hold.owner for hold in yielding)}
    firm = [key for key in owners if key not in excluded]
    context.set_aside = next((gang.conduct.aside for gang in circle if gang.key in owners), None)
    context.set_aside_nodes = {hold.node: key for key in firm for hold in owners[key].values()}
    tenant = circle[0].conduct.tenant
    context.may_set_aside = all(books.gangs[key].conduct.tenant != tenant for key in firm)


def give_up(books: Books, gang: Gang) -> None:
    """Release the places that a gang holds for its pending members."""
    books.holds.release(books.holds.of(gang.key, Purpose.GATHERING, Purpose.SET_ASIDE))


def note_drain(books: Books, node: str) -> None:
    """A pod has left a node, so whoever has room set aside there now has something to lose."""
    for hold in books.holds.on(node) if books.holds.owners(Purpose.SET_ASIDE) else ():
        books.gangs[hold.owner].conduct.drained = True


def end_set_aside(books: Books, gang: Gang) -> None:
    """Once any part of what was set aside is gone, the rest goes, and the next in line may ask."""
    conduct = gang.conduct
    if conduct.aside and len(books.holds.of(gang.key, Purpose.SET_ASIDE)) != conduct.aside_count:
        books.holds.release(books.holds.of(gang.key, Purpose.SET_ASIDE))
        conduct.aside = None
        books.ledger.changes |= Change.POD_RELEASED


def _gives_way(
    books: Books,
    owner: Gang,
    theirs: Rank,
    purpose: Purpose,
    gang: Gang,
    rank: Rank,
    unit: QueueUnit,
) -> bool:
    held, wanted = owner.conduct, gang.conduct
    if rank[0] != theirs[0]:
        return rank[0] < theirs[0]
    if held.tenant.queue != unit.tenant:
        # Between queues, priority means nothing, and a guarantee beats borrowing.
        accounts = books.ledger.accounts
        cost = dict.fromkeys(unit.resources, 1)  # The holds are in its usage already.
        borrows = not accounts.entitled(held.tenant.queue, cost, [(held.tenant.queue, cost, 1)])
        entitled = accounts.entitled(unit.tenant, unit.resources)
        if borrows == entitled:
            return entitled
        if purpose is not Purpose.SET_ASIDE:
            # Some fixed order is needed, or two gangs could each hold what the other lacks.
            return purpose is Purpose.GATHERING and gang.arrival < owner.arrival
    elif purpose is not Purpose.SET_ASIDE or held.tenant == wanted.tenant:
        return rank < theirs
    elif held.priority != wanted.priority:
        return wanted.priority > held.priority
    if held.aside and wanted.aside and held.aside.since != wanted.aside.since:
        # Free places all go to one gang, or several would each sit on a part of what they need.
        return wanted.aside.since < held.aside.since
    # Fair shares keep shifting, so they may only undo a wait in which nothing has been idle yet.
    return not held.drained and books.tenant_order(gang) < books.tenant_order(owner)
