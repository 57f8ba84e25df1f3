"""Keeps the figures on which a cycle chose its nodes and cards, for the cycle's trace.

It reads only what the evaluators have worked out for the decision, and never calls a plugin. So
the figures are the ones that counted, and a plugin cannot tell whether a cycle is being watched.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
from msgspec import structs

from muster.framework import Framework, Plan, Scores, Snapshot
from muster.framework.columns import Breakdown, Rows
from muster.framework.evaluator import CardBreakdown, PodEvaluator
from muster.model.decisions import MOST_CHOICES, MOST_PLUGINS, Basis, Choice, Contest, finite
from muster.model.gpus import Cards
from muster.model.limits import NAME_LENGTH
from muster.model.pods import Pod

KEY = "scorecard"  # In `Framework.action_state`, which an inner cycle does not share.

_EXCLUDED = "failed before"


class Look(NamedTuple):
    """The nodes that a member was offered, before any predicate."""

    rows: Rows | None  # None for all.
    excluded: Sequence[int]  # They are the last choice.
    confined_by: str  # Who left out the other rows.
    domain: str


class Scorecard:
    def __init__(self, *, detailed: bool) -> None:
        """Without `detailed`, it has only what a cycle works out in any case, and costs nothing."""
        self.detailed = detailed
        self.action = ""  # The one that made the plan.
        self._plan: Plan | None = None
        self._refused: list[Choice] = []
        if detailed:
            self._shapes: dict[str, tuple[int, int]] = {}  # By UID: its shape, and its count.
            self._followed: set[str] = set()
            self._latest: dict[int, tuple[PodEvaluator, Breakdown, Look]] = {}  # By shape.
            self._tried: dict[tuple[str, str], Choice] = {}  # By UID and node, in this action.
            self._planned = self._tried  # The same, of the action that made the plan.

    def watch(self, shapes: Iterable[Sequence[PodEvaluator]]) -> None:
        """Follow the first member of each shape, and then the others, in the order of placing."""
        shapes, self._latest = list(islice(shapes, MOST_CHOICES)), {}
        for shape, members in enumerate(shapes):
            for member in members:
                member.watched, self._shapes[member.pod.uid] = True, (shape, len(members))
        in_turn = chain((each[0] for each in shapes), *(each[1:] for each in shapes))
        self._followed = {member.pod.uid for member in islice(in_turn, MOST_CHOICES)}

    def looked(self, member: PodEvaluator, draft: Snapshot, look: Look) -> None:
        """The member is about to take its best node, if there is any."""
        if member.seen and member.seen.stamps is draft.stamps:
            self._latest[self._shapes[member.pod.uid][0]] = member, member.seen, look

    def placed(
        self, member: PodEvaluator, draft: Snapshot, at: int, cards: Cards, look: Callable[[], Look]
    ) -> None:
        """The member goes on this draft, which may yet be dropped."""
        pod, seen, row = member.pod, member.seen, draft.row(at)
        if pod.uid not in self._followed:
            member.seen = None  # A large gang must not keep an array for each member.
            return
        shape, alike = self._shapes[pod.uid]
        choice = _choice(pod, alike, Basis.ACTION, row.node.name, cards)
        if seen and seen.stamps is draft.stamps:
            latest = self._latest.get(shape)
            if latest and latest[1] is seen:
                choice = _on_node(choice, member, seen, latest[2], draft)
            else:  # It did not ask for its best node.
                choice = _on_node(choice, member, seen, look(), draft)
                choice = structs.replace(choice, basis=Basis.SEARCH)
        if member.seen_cards and member.seen_cards.row is row:
            choice = structs.replace(choice, among_cards=_among_cards(member.seen_cards, cards[0]))
        self._tried[pod.uid, choice.node] = choice

    def swapped(self, before: Snapshot, after: Snapshot) -> None:
        """Like members have changed places."""
        moved = {}
        for (old, at), (new, _) in zip(before.placed, after.placed, strict=True):
            node = before.row(at).node.name
            if old.uid != new.uid and (choice := self._tried.pop((old.uid, node), None)):
                names = {"pod": new.name, "uid": new.uid, "scored_for": old.name}
                moved[new.uid, node] = structs.replace(choice, **names)
        self._tried |= moved

    def refused(self, pod: Pod, alike: int, nodes: int, removed: Mapping[str, int]) -> None:
        """The member that the refusal names. Later actions try drafts that are not the cluster."""
        contest = Contest(nodes, _bounded(removed))
        self._refused = [structs.replace(_choice(pod, alike, Basis.NONE), among_nodes=contest)]
        named = self._shapes.get(pod.uid) if self.detailed else None
        for shape, (member, seen, look) in self._latest.items() if self.detailed else ():
            if not named or shape != named[0]:
                choice = _choice(member.pod, self._shapes[member.pod.uid][1], Basis.NONE)
                contest = Contest(nodes, _bounded(_filtered(member, seen, look)[0]))
                self._refused.append(structs.replace(choice, among_nodes=contest))

    def action_ended(self, name: str, outcome: object) -> None:
        if isinstance(outcome, Plan):
            if not (self._plan and self._plan.placements is outcome.placements):
                self.action = name
                if self.detailed:
                    self._planned = self._tried
            self._plan = outcome
        if self.detailed:
            self._tried = {}

    def choices(self, plan: Plan | None) -> tuple[Choice, ...]:
        """The shapes that found no free node, and then some members of the cycle's final plan."""
        if plan is None:
            return tuple(self._refused[:MOST_CHOICES])
        lacked = plan.rest or plan.victims
        refused = [c for c in self._refused if lacked and c.among_nodes and not c.among_nodes.left]
        tried = self._planned if self.detailed else {}
        basis = Basis.RESERVATION if plan.reservation else Basis.VICTIMS if plan.victims else None
        known_first = sorted(plan.placements, key=lambda c: (c.pod.uid, c.node) not in tried)
        places = []
        # Without the scores, nothing true can be said of a node that was chosen by them.
        for context in known_first[:MOST_CHOICES] if self.detailed or basis else ():
            pod, node = context.pod, context.node
            choice = tried.get((pod.uid, node))
            if choice is None or choice.cards != pod.cards:
                choice = _choice(pod, 0, Basis.ACTION, node, pod.cards)
            if basis:
                choice = structs.replace(choice, basis=basis, among_nodes=None, domain="")
            places.append(choice)
        return *refused[:MOST_CHOICES], *places


def scorecard_of(framework: Framework) -> Scorecard | None:
    scorecard: Scorecard | None = framework.action_state.get(KEY)
    return scorecard


def confiners(framework: Framework) -> str:
    """The name of the filter that keeps a gang to a subset of the nodes."""
    return "+".join(sorted(framework.subset_fns)) or "subset"


def _choice(pod: Pod, alike: int, basis: Basis, node: str = "", cards: Cards = ()) -> Choice:
    return Choice(pod.namespace, pod.name, pod.uid, alike, basis, node, cards)


def _filtered(member: PodEvaluator, seen: Breakdown, look: Look) -> tuple[Counter[str], Rows]:
    """How many nodes each filter removed, and the rows that are left."""
    removed, plugins = Counter[str](), member.predicate_plugins
    *counts, fitting = np.bincount(seen.passed, minlength=len(plugins) + 1).tolist()
    for plugin, count in zip(plugins, counts, strict=True):
        removed[plugin] += count
    fits = seen.passed == len(plugins)
    rows = fits.nonzero()[0] if look.rows is None else look.rows[fits[look.rows]]
    removed[look.confined_by] += fitting - len(rows)
    if look.excluded and (others := rows[~np.isin(rows, look.excluded)]).size:
        removed[_EXCLUDED], rows = len(rows) - len(others), others
    return removed, rows


def _on_node(
    choice: Choice, member: PodEvaluator, seen: Breakdown, look: Look, draft: Snapshot
) -> Choice:
    at = draft.table.index[choice.node]
    last_resort = at in look.excluded
    removed, rows = _filtered(member, seen, look._replace(excluded=()) if last_resort else look)
    others = rows[rows != at]
    contest = _contest(
        Contest(len(draft), _bounded(removed)),
        zip(member.scorer_plugins, seen.scores[:, np.append(at, others)], strict=True),
        len(others),
        lambda n: draft.row(int(others[n])).node.name,
    )
    fitting = np.count_nonzero(seen.passed == len(member.predicate_plugins))
    if last_resort:
        basis = Basis.LAST_RESORT
    elif len(rows) + removed[_EXCLUDED] < fitting:
        basis = Basis.TOPOLOGY
    else:
        basis = Basis.TIE if contest.tied else Basis.SCORE if others.size else Basis.ONLY
    domain = look.domain[: NAME_LENGTH.most].encode(errors="replace").decode()  # A plugin's text.
    return structs.replace(choice, basis=basis, among_nodes=contest, domain=domain)


def _among_cards(seen: CardBreakdown, winner: str) -> Contest:
    assert seen.row.cards is not None
    removed, gpus = Counter[str](), seen.row.cards.gpus
    for (_, before), (plugin, after) in pairwise([("", gpus), *seen.left]):
        removed[plugin] += len(before) - len(after)
    ids = [gpu.id for gpu in seen.left[-1][1]]
    order = sorted(range(len(ids)), key=lambda at: ids[at] != winner)
    parts = ((plugin, scores[order]) for plugin, scores in seen.scores)
    filtered = Contest(len(gpus), _bounded(removed))
    return _contest(filtered, parts, len(ids) - 1, lambda n: ids[order[n + 1]])


def _contest(
    filtered: Contest,
    parts: Iterable[tuple[str, Scores]],
    others: int,
    name_of_other: Callable[[int], str],
) -> Contest:
    """Each of `parts` has the winner's score, and then those of the others that were left."""
    by_plugin: dict[str, Scores] = {}
    totals = np.zeros(1 + others)
    with np.errstate(all="ignore"):
        for plugin, scores in parts:
            by_plugin[plugin] = by_plugin[plugin] + scores if plugin in by_plugin else scores
            totals += scores
    np.fmax(totals, -np.inf, out=totals)
    shown = [0, int(totals[1:].argmax()) + 1] if others else [0]
    plugins = islice(by_plugin.items(), MOST_PLUGINS)
    return structs.replace(
        filtered,
        runner_up=name_of_other(shown[1] - 1) if others else "",
        scores={name: tuple(map(finite, each[shown].tolist())) for name, each in plugins},
        tied=int(np.count_nonzero(totals[1:] == totals[0])),
    )


def _bounded(removed: Mapping[str, int]) -> dict[str, int]:
    counts = [(name, count) for name, count in removed.items() if count]
    if len(counts) > MOST_PLUGINS:
        counts[MOST_PLUGINS - 1 :] = [("others", sum(n for _, n in counts[MOST_PLUGINS - 1 :]))]
    return dict(counts)
