"""The result of `muster explain`, as JSON and as text."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from muster.cli.explain.evictions import PastEviction
from muster.cli.explain.members import Member
from muster.cli.explain.reported import ReportedCause
from muster.cli.terminal import print_labelled, short_duration
from muster.model.errors import counted, listed
from muster.simulator.advice.levers import Change
from muster.simulator.advice.position import Place
from muster.simulator.advice.search import Suggestion
from muster.simulator.rehearsal import Eviction
from muster.state.views import Branch, LaterStage, Outline

_EVICTIONS_SHOWN = 3


class Phase(StrEnum):
    WAITING = "Waiting"
    PLACED = "Placed"
    FINISHED = "Finished"
    EMPTY = "Empty"
    EVICTED = "Evicted"


class Start(Struct, frozen=True, rename="camel"):
    in_seconds: int
    at: str
    evicts: list[Eviction]


class Explanation(Struct, rename="camel"):
    kind: str
    namespace: str
    name: str
    state: Phase
    gang: str | None = None
    reason: str | None = None
    message: str | None = None
    reported: ReportedCause | None = None
    planned: bool = False
    place: Place | None = None
    expected_start: Start | None = None
    suggestions: list[Suggestion] = []
    notes: list[str] = []
    gangs: list[str] = []
    stages: list[LaterStage] = []
    tree: Branch | None = None
    members: list[Member] = []
    evictions: list[PastEviction] = []
    published_at: str | None = None  # Set if `place` and `expected_start` are the leader's.
    to_front: Change | None = None  # If others of its queue are ahead of it.

    def print_tables(self) -> None:
        print_labelled(self._lines())
        # Unwrapped, so that it can be pasted.
        if front := self._suggested_front or self.to_front:
            print(f"\n{front.command}")

    @property
    def _suggested_front(self) -> Change | None:
        return next((c for each in self.suggestions for c in each.changes if c.command), None)

    def _lines(self) -> Iterator[tuple[str, str, str]]:
        other = self.gang and self.gang != self.name
        member = f", of the gang {self.gang}" if other and not self.gangs else ""
        yield f"{self.kind}:", f"{self.namespace}/{self.name}{member}", "bold"
        if len(self.gangs) > 1:
            yield "Gangs:", f"{listed(self.gangs)}. This shows {self.gang}.", "bold"
        elif other and self.gangs:
            yield "Gang:", self.gangs[0], "bold"
        state = f"{self.state} ({self.reason})" if self.reason else self.state
        yield "State:", state, "bold yellow" if self.state is Phase.WAITING else "bold"
        if self.message:
            yield "Why:" if self.state is Phase.WAITING else "", self.message, "bold"
        if (last := self.reported) and last.reason != self.reason and last.message != self.message:
            yield "Last told:", f"{last.reason}: {last.message}", "bold"
        if place := self.place:
            more = place.position - 1 - len(place.ahead)
            ahead = f", behind {', '.join(place.ahead)}" if place.ahead else ""
            ahead += f" and {more} more" if more and ahead else ""
            yield (
                "In line:",
                f"{place.position} of {place.length} in the queue {place.queue}{ahead}",
                "bold",
            )
        if start := self.expected_start:
            when = f"In about {short_duration(start.in_seconds)}, at {start.at}, if pods end when "
            when += "they have declared and nothing new goes ahead"
            yield (
                "Starts:",
                f"{when if start.in_seconds else 'Now'}.{_evicting(start.evicts)}",
                "bold",
            )
        for number, suggestion in enumerate(self.suggestions):
            first, *rest = (change.text for change in suggestion.changes)
            text = ", and ".join([first, *(each[0].lower() + each[1:] for each in rest)])
            label = "Or:" if number else "To start:"
            yield label, f"{text}.{_evicting(suggestion.evicts)}", "bold green"
        if self.to_front and not self._suggested_front:
            yield "To be next:", f"{self.to_front.text}.", "bold green"
        outline = Outline(self.stages, self.tree)
        for number, text in enumerate(outline.stage_lines()):
            yield "" if number else "Stages:", text, "bold"
        for number, (depth, text) in enumerate(outline.tree_lines()):
            yield "" if number else "Sub-groups:", f"{'  ' * depth}{text}", "bold"
        for number, running in enumerate(self.members):
            yield "" if number else "Running:", str(running), "bold"
        for eviction in self.evictions[:_EVICTIONS_SHOWN]:
            yield from eviction.lines()
        if earlier := len(self.evictions[_EVICTIONS_SHOWN:]):
            yield "Earlier:", f"{counted(earlier, 'eviction')}, which -o json shows.", "bold"
        for note in self.notes:
            yield "Note:", note, "bold"


def _evicting(evictions: list[Eviction]) -> str:
    names = [f"{each.namespace}/{each.name}" for each in evictions]
    return f" That evicts {counted(len(names), 'pod')}: {listed(names)}." if names else ""
