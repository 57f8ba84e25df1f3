"""Judges whole sets of victims by placing the gang anew without them.

This finds what a search node by node cannot: members of mixed sizes that fit only one way, victims
on other nodes that a predicate objects to, and sets that are lawful only in some combinations.
"""

from collections.abc import Iterable, Sequence

from muster.cycle.placement import nested
from muster.cycle.placement.greedy import fill
from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.placement.search import Failure, search
from muster.cycle.victims.allowances import EvictionAllowance, QuotaDebt
from muster.cycle.work import Resumable
from muster.framework import Scope, Snapshot
from muster.framework.accounts import Charge
from muster.framework.victims import Victim

_SEARCH_BUDGET = 2_000
# Combinations are tried only among this many victims, and for this many steps.
_MOST_TO_COMBINE = 24
_STEPS_FOR_COMBINATIONS = 8_000


def charges_of(victims: Iterable[Victim]) -> dict[str, Charge]:
    """By UID. A spot member is in its whole gang too."""
    return {charge.pod.uid: charge for victim in victims for charge in victim.charges}


def cleared(
    problem: PlacementProblem, snapshot: Snapshot, victims: Iterable[Victim]
) -> Resumable[Snapshot]:
    """The cluster without these victims."""
    charges, rows = charges_of(victims), {}
    for at in {snapshot.locate(charge.node) for charge in charges.values()}:
        if at is not None:
            row = snapshot.row(at)
            rows[at] = row.without_pods(charges)
            yield from problem.work.spend(load=len(row.pods) / 30)
    return snapshot.with_rows(rows)


class VictimSets:
    def __init__(
        self,
        problem: PlacementProblem,
        snapshot: Snapshot,
        allowance: EvictionAllowance,
        debt: QuotaDebt,
    ) -> None:
        self._problem = problem
        self._snapshot = snapshot
        self._allowance = allowance
        self._debt = debt
        self._last_step = problem.work.steps + _STEPS_FOR_COMBINATIONS

    def any_lawful(self, victims: list[Victim]) -> Resumable[tuple[list[Victim], Layout] | None]:
        """A lawful set that makes room, with no regard to its size. The cheapest come first."""
        return (yield from self._extend([], self._allowance, victims))

    def smallest(
        self, victims: list[Victim], layout: Layout, *, lawful: bool = True
    ) -> Resumable[tuple[list[Victim], Layout]]:
        """Reprieve all that the layout's members can do without. The cheapest come first."""
        members = layout.counts[0] if len(layout.counts) == 1 else 0
        chunks = [victims]
        while chunks:
            chunk = chunks.pop()
            spared = set(chunk)
            fewer = [each for each in victims if each not in spared]
            other = yield from self._layout(fewer, members)
            if other and (not lawful or self._allowance.after_all(fewer)):
                victims, layout = fewer, other
            elif half := len(chunk) // 2:
                chunks += chunk[:half], chunk[half:]
        return victims, layout

    def _extend(
        self, taken: list[Victim], allowance: EvictionAllowance, others: Sequence[Victim]
    ) -> Resumable[tuple[list[Victim], Layout] | None]:
        """A lawful set that makes room, and has all of `taken` and some of the `others`."""
        gone = charges_of(taken)
        lawful, together, rest, so_far = [], list(taken), allowance, dict(gone)
        for victim in others:
            yield from self._problem.work.spend(load=len(victim.charges) / 10)
            if alone := allowance.after(victim, _new(victim, gone)):
                lawful.append((victim, alone))
                if more := rest.after(victim, _new(victim, so_far)):
                    together.append(victim)
                    rest = more
                    so_far |= charges_of([victim])
        candidates = [victim for victim, _ in lawful]
        if layout := (yield from self._layout(together)):
            return together, layout
        if len(together) == len(taken) + len(lawful):
            return None
        if len(lawful) > _MOST_TO_COMBINE:
            return (yield from self._only_those_in_the_way(candidates))
        for at, (victim, after) in enumerate(lawful):
            in_time = self._problem.work.steps < self._last_step
            if not (in_time and (yield from self._layout([*taken, *candidates[at:]]))):
                return None
            if found := (yield from self._extend([*taken, victim], after, candidates[at + 1 :])):
                return found
        return None

    def _only_those_in_the_way(
        self, victims: list[Victim]
    ) -> Resumable[tuple[list[Victim], Layout] | None]:
        """Of many victims, a predicate that looks across nodes mostly objects to very few."""
        layout = (yield from self._layout(victims)) if self._problem.scope > Scope.ROW else None
        found = (yield from self.smallest(victims, layout, lawful=False)) if layout else None
        return found if found and self._allowance.after_all(found[0]) else None

    def _layout(self, victims: list[Victim], members: int = 0) -> Resumable[Layout | None]:
        """The quorum in these victims' place, or so many `members` if all are alike."""
        problem = self._problem
        yield from problem.work.spend(1)
        if self._debt.after(charges_of(victims).values()).owed:
            return None
        start = problem.start((yield from cleared(problem, self._snapshot, victims)))
        if problem.tree:
            found = yield from nested.place_quorum(problem, start, _SEARCH_BUDGET)
            if not (isinstance(found, Failure) or any(found.counts)):
                found = yield from nested.grow(problem, found, 1)
            return None if isinstance(found, Failure) or not any(found.counts) else found
        wanted = (members,) if members else problem.easiest_quorum(at_least=1)
        layout = yield from fill(problem, start, wanted)
        if layout.counts != wanted and not (members or problem.greedy_is_optimal):
            found = yield from search(problem, start, _SEARCH_BUDGET)
            layout = start if isinstance(found, Failure) else found
        enough = layout.counts == wanted if members else problem.meets_quorum(layout.counts)
        return layout if enough and any(layout.counts) else None


def _new(victim: Victim, gone: dict[str, Charge]) -> list[Charge]:
    return [charge for charge in victim.charges if charge.pod.uid not in gone]
