"""Where a waiting gang stands among the others of its queue."""

from msgspec import Struct

from muster.model.causes import Cause
from muster.model.gangs import GangKey
from muster.state import admission, attempts
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.pre_filter import pre_filter
from muster.state.quorum import standing_of

_NAMED_AHEAD = 3


class Place(Struct, frozen=True):
    queue: str
    position: int  # From 1.
    length: int
    ahead: list[str]  # The first few.


def place_of_unit(books: Books, key: GangKey) -> Place | None:
    """Among the Jobs and PodGroups that wait for admission."""
    ticket = books.units.tickets.get(key)
    if ticket is None or ticket.line is None:
        return None
    if books.ledger.accounts.tree.problem(*ticket.tenant):
        return None
    order, accounts, queue = books.framework.tenant_order, books.ledger.accounts, ticket.unit.tenant
    line = sorted(
        (each for each in books.units.by_queue[queue].values() if each.line),
        key=lambda each: (order(each.tenant, each.unit.priority, accounts), each.place),
    )
    return _place(queue, [each.key for each in line], key)


def place_of_gang(books: Books, key: GangKey, now: float) -> Place | None:
    """Among the gangs that have their members, in the order in which they would be tried now."""
    gang = books.gangs.get(key)
    if gang is None or not _is_in_line(books, gang, now):
        return None
    queue = gang.conduct.tenant.queue
    line = [
        each
        for each in books.gangs
        if each.conduct.tenant.queue == queue and _is_in_line(books, each, now)
    ]
    line.sort(key=lambda each: _turn(books, each, now))
    return _place(queue, [each.key for each in line], key)


def _is_in_line(books: Books, gang: Gang, now: float) -> bool:
    tenant = gang.conduct.tenant
    if not gang.members.pending or gang.conduct.launch:
        return False
    usable = not books.ledger.accounts.tree.problem(tenant.queue, tenant.namespace)
    return usable and not isinstance(pre_filter(books, gang, now), Cause)


def _turn(books: Books, gang: Gang, now: float) -> tuple[object, ...]:
    standing = standing_of(books, gang)
    unit = admission.apply(books, gang, standing, now).unit
    return books.turn_of(gang, attempts.rank_of(books, gang, standing, unit))


def _place(queue: str, line: list[GangKey], key: GangKey) -> Place:
    at = line.index(key)
    return Place(queue, at + 1, len(line), [str(each) for each in line[: min(at, _NAMED_AHEAD)]])
