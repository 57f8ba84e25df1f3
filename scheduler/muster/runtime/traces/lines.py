"""Puts a cycle's decision into words, for `muster trace`, the spans and the status page.

The lines hold names that tenants chose, so whoever shows them must treat them as text.
"""

from collections.abc import Iterator

from muster.model.decisions import Basis, Choice, Contest, Decision, Evicted, Rival, Turn
from muster.model.errors import counted
from muster.runtime.traces.record import CycleRecord, EvictedBy

_TRIGGERS = {
    "new": "first try",
    "hint": "woken by a change that could help it",
    "retry": "tried again after its own change or a timer",
    "periodic": "periodic retry",
}
_URGENCIES = {
    "half-bound": "first claim, as it is partly bound",
    "repair": "first claim, as it lost members or has evicted for its place",
    "front": "moved to the front by an admin",
}
_TERMS = {
    "urgency": "its first claim",
    "front": "an admin's move to the front",
    "refusals": "the other's many or costly refusals in a row",
    "guarantee": "its guarantee",
    "reservation": "its older reservation",
    "aging": "its long wait, which outranks fair share",
    "arrival": "order of arrival",
}
_BASES = {
    Basis.SCORE: "best score",
    Basis.ONLY: "the only node that fits",
    Basis.TIE: "tie-break, as the first of the nodes with the best score",
    Basis.TOPOLOGY: "best score within the nodes chosen for its gang",
    Basis.SEARCH: "found by the search, as the best scores left no room for the whole gang",
    Basis.LAST_RESORT: "last resort, as every node that fits has failed this gang before",
    Basis.VICTIMS: "where the victims cost least, not by score",
    Basis.RESERVATION: "reserved, as it should drain soonest, not by score",
    Basis.ACTION: "chosen by the action, not by score",
}
_ROOMS = {
    "own": "It takes room that was reserved or held for it.",
    "backfill": "It backfills room that is reserved for after its end.",
    "displaced": "It takes room that lower-ranked gangs held.",
}


def decision_lines(cycle: CycleRecord) -> list[str]:
    """All that a record says of the decision. A line that starts with spaces details the last."""
    lines = [f"gang group: {', '.join((cycle.gang, *cycle.peers))}"] if cycle.peers else []
    if cycle.evicted_by:
        lines.append(eviction_line(cycle.evicted_by))
    return [*lines, *_lines(cycle.decision)] if cycle.decision else lines


def turn_lines(turn: Turn) -> Iterator[str]:
    facts = (
        f"queue {turn.queue}",
        f"priority {turn.priority}",
        "within its guarantee" * turn.guaranteed,
        _URGENCIES.get(turn.urgency, ""),
        _TRIGGERS.get(turn.trigger, turn.trigger),
    )
    yield f"turn: {', '.join(filter(None, facts))}"
    for rival in turn.rivals:
        yield f"  before {rival.gang} of queue {rival.queue}, by {_term(rival)}"
    if not turn.rivals:
        yield "  no other gang was ready to be tried"


def choice_lines(choice: Choice) -> Iterator[str]:
    name = choice.pod if choice.alike < 2 else f"{choice.pod} (1 of {choice.alike} alike)"
    if choice.basis is Basis.NONE:
        fits = choice.among_nodes and choice.among_nodes.left
        yield f"{name} had room by itself" if fits else f"{name} found no free node"
    else:
        within = f", in {choice.domain}" if choice.domain else ""
        yield f"{name} on {choice.node}: {_BASES[choice.basis]}{within}"
    if choice.scored_for:
        yield f"  to put ranks in order, it took the place found for {choice.scored_for}"
    if choice.among_nodes:
        yield from _contest("nodes", choice.node, choice.among_nodes)
    if choice.among_cards:
        yield from _contest("cards", ",".join(choice.cards), choice.among_cards)
    elif choice.cards:
        yield f"  cards: {', '.join(choice.cards)}, not by score"


def victim_line(victim: Evicted) -> str:
    return f"victim {victim.gang} of queue {victim.queue}, {_loss(victim)}"


def eviction_line(eviction: EvictedBy) -> str:
    by = f" for {eviction.gang}" if eviction.gang else ""
    by += f" by queue {eviction.queue}" if eviction.queue else ""
    cycle = f" See trace {eviction.trace_id}." if eviction.trace_id else ""
    return f"evicted{by}, {_loss(eviction.victim)}.{cycle}"


def _lines(decision: Decision) -> Iterator[str]:
    if decision.turn:
        yield from turn_lines(decision.turn)
    for choice in decision.choices:
        yield from choice_lines(choice)
    if more := decision.placed - sum(bool(choice.node) for choice in decision.choices):
        yield f"and {more} more placed by {decision.action}"
    if decision.room:
        yield _ROOMS[decision.room]
    yield from map(victim_line, decision.victims)
    if more := decision.victim_gangs - len(decision.victims):
        yield f"and {more} more victims"


def _term(rival: Rival) -> str:
    if rival.by == "age":
        return f"age: {rival.figures[0]:.0f} s against {rival.figures[1]:.0f} s"
    figures = " against ".join(f"{n:.10g}" if n.is_integer() else f"{n:.4g}" for n in rival.figures)
    term = _TERMS.get(rival.by, rival.by)
    return f"{term}: {figures}" if figures else term


def _contest(kind: str, winner: str, contest: Contest) -> Iterator[str]:
    removed = ", ".join(f"{name} {count}" for name, count in contest.removed.items())
    left = f"  {kind}: {contest.left} of {contest.total} left"
    yield f"{left}; removed by {removed}" if removed else left
    if contest.scores:
        totals = tuple(map(sum, zip(*contest.scores.values(), strict=True)))
        parts = {**contest.scores, "total": totals}
        scores = (f"{name} {' / '.join(f'{s:.6g}' for s in each)}" for name, each in parts.items())
        names = " / ".join(filter(None, (winner, contest.runner_up)))
        tie = f"; a tie of {contest.tied + 1}" if contest.tied else ""
        yield f"  scores of {names}: {', '.join(scores)}{tie}"


def _loss(victim: Evicted) -> str:
    pods = counted(victim.pods, "pod")
    figures = f" ({victim.figures})" if victim.figures else ""
    return f"{pods} on {', '.join(victim.nodes)}: {victim.grounds}{figures}"
