"""Which of the room that other gangs hold while they wait, a gang may use."""

from muster.framework import Change, Demand, SchedulingContext
from muster.framework.coordinator import QueueUnit
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.holds import Hold, HoldKind, Rank


def to(books: Books, circle: list[Gang], rank: Rank, unit: QueueUnit) -> list[Hold]:
    """The holds that give way to a gang, the worst-ranked first."""
    holds: list[Hold] = []
    if not books.holds.any_waiting:
        return holds
    # Room is set aside on top of what is there, and must not keep a gang from what it holds.
    firm = (books.holds.of(gang.key, HoldKind.PARTIAL, HoldKind.PLACEHOLDER) for gang in circle)
    own_nodes = {hold.node for some in firm for hold in some}
    for purpose in (HoldKind.PARTIAL, HoldKind.PLACEHOLDER, HoldKind.RESERVATION):
        for key, table in books.holds.owners(purpose).items():
            owner, theirs = books.gangs[key], next(iter(table.values())).rank
            if owner not in circle and _gives_way(
                books, owner, theirs, purpose, circle[0], rank, unit
            ):
                holds += table.values()
            elif own_nodes and purpose is HoldKind.RESERVATION and owner not in circle:
                holds += (hold for hold in table.values() if hold.node in own_nodes)
    return sorted(holds, key=lambda hold: hold.rank, reverse=True)


def for_backfill(
    books: Books, circle: list[Gang], demands: tuple[Demand, ...], yielding: list[Hold]
) -> list[Hold]:
    """Room that is set aside for a time by which every one of these pods will have ended."""
    owners = books.holds.owners(HoldKind.RESERVATION)
    if not owners or any(each.min_resources or not each.preemptible for each in demands):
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
    owners = books.holds.owners(HoldKind.RESERVATION)
    if not owners:
        return
    excluded = {*(gang.key for gang in circle), *(hold.owner for hold in yielding)}
    firm = [key for key in owners if key not in excluded]
    context.reservation = next((gang.conduct.aside for gang in circle if gang.key in owners), None)
    context.reserved_nodes = {hold.node: key for key in firm for hold in owners[key].values()}
    tenant = circle[0].conduct.tenant
    context.may_reserve = all(books.gangs[key].conduct.tenant != tenant for key in firm)


def give_up(books: Books, gang: Gang) -> None:
    """Release the places that a gang holds for its pending members."""
    books.holds.release(books.holds.of(gang.key, HoldKind.PARTIAL, HoldKind.RESERVATION))


def note_drain(books: Books, node: str) -> None:
    """A pod has left a node, so whoever has room set aside there now has something to lose."""
    for hold in books.holds.on(node) if books.holds.owners(HoldKind.RESERVATION) else ():
        books.gangs[hold.owner].conduct.drained = True


def end_set_aside(books: Books, gang: Gang) -> None:
    """Once any part of what was set aside is gone, the rest goes, and the next in line may ask."""
    conduct = gang.conduct
    if conduct.aside and len(books.holds.of(gang.key, HoldKind.RESERVATION)) != conduct.aside_count:
        books.holds.release(books.holds.of(gang.key, HoldKind.RESERVATION))
        conduct.aside = None
        books.ledger.changes |= Change.POD_RELEASED


def _gives_way(
    books: Books,
    owner: Gang,
    theirs: Rank,
    purpose: HoldKind,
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
        if purpose is not HoldKind.RESERVATION:
            # Some fixed order is needed, or two gangs could each hold what the other lacks.
            return purpose is HoldKind.PARTIAL and gang.arrival < owner.arrival
    elif purpose is not HoldKind.RESERVATION or held.tenant == wanted.tenant:
        return rank < theirs
    elif held.priority != wanted.priority:
        return wanted.priority > held.priority
    if held.aside and wanted.aside and held.aside.since != wanted.aside.since:
        # Free places all go to one gang, or several would each sit on a part of what they need.
        return wanted.aside.since < held.aside.since
    # Fair shares keep shifting, so they may only undo a wait in which nothing has been idle yet.
    return not held.drained and books.tenant_order(gang) < books.tenant_order(owner)
