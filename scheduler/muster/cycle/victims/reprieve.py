"""Keeps the members placed while one victim after another is reprieved, that is, put back."""

from collections import defaultdict
from collections.abc import Container, Iterable
from functools import reduce

from msgspec import structs

from muster.cycle.placement.problem import Layout, PlacementProblem
from muster.cycle.work import Resumable
from muster.framework import NodeRow, Scope, Snapshot
from muster.framework.evaluator import PodEvaluator
from muster.model.pods import Pod


def fits(evaluator: PodEvaluator, draft: Snapshot, at: int, row: NodeRow) -> bool:
    """Whether a member could go on a node, were its row this one. No other row is read."""
    if not row.has_room(evaluator.pod.requests) or not evaluator.cards(row):
        return False
    return evaluator.scope < Scope.ROW or evaluator.passes(
        draft.with_rows({at: row}), at, Scope.ROW
    )


class Reprieve:
    def __init__(
        self,
        problem: PlacementProblem,
        snapshot: Snapshot,
        layout: Layout,
        gone: Container[str],
    ) -> None:
        """`gone` has the UIDs of the victims, and shrinks as they are reprieved."""
        self._problem = problem
        self._snapshot = snapshot
        self._gone = gone
        self._counts = layout.counts
        self._templates = problem.templates.values()
        self._evaluators = {
            each.pod.uid: each for pod_set in problem.pod_sets for each in pod_set.members
        }
        self._members: dict[int, list[Pod]] = defaultdict(list)
        for pod, at in layout.draft.placed:
            if pod.devices:  # They are chosen again as victims return.
                pod = structs.replace(self._evaluators[pod.uid].pod, cards=pod.cards)
            self._members[at].append(pod)
        # A member moves only within the narrowest domain that its sub-groups name.
        self._domains = {
            member.pod.uid: group.nearest.codes
            for group in (problem.tree.walk() if problem.tree else ())
            for at in group.own
            for member in problem.pod_sets[at].members
        }
        self._roomy: dict[int, None] = {}  # The cleared rows that could take another member.

    def offer(self, cleared: Iterable[int]) -> Resumable[None]:
        """Let members move to these rows, which victims have left."""
        # Where predicates look beyond one node, moving one member could cost another its place.
        for at in sorted(cleared) if self._problem.scope <= Scope.ROW else ():
            if self._has_room(at):
                self._roomy[at] = None
            yield from self._problem.work.spend()

    def makes_room(self, rows: Iterable[int]) -> Resumable[bool]:
        """Pods are back on these rows. Members may move to room that other victims leave."""
        trial: dict[int, list[Pod]] = {}
        for at in rows:
            staying = trial[at] = list(trial.get(at, self._members[at]))
            while not self._hosts(at, staying):
                if not (yield from self._move(staying.pop(), at, trial)):
                    return False
            yield from self._problem.work.spend()
        self._members |= trial
        for at in trial:
            if at in self._roomy and not self._has_room(at):
                del self._roomy[at]
        return True

    def checked(self, draft: Snapshot) -> Resumable[Layout | None]:
        """Place the members again, on a draft without the victims, under every predicate."""
        waiting = [(pod, at) for at, pods in self._members.items() for pod in pods]
        while waiting:  # A member may need another to be there first.
            refused = []
            for pod, at in waiting:
                yield from self._problem.work.spend(1)
                if (evaluator := self._evaluators[pod.uid]).passes(draft, at):
                    draft = draft.with_pod(evaluator.placed(draft, at, pod.cards), at)
                else:
                    refused.append((pod, at))
            if len(refused) == len(waiting):
                return None
            waiting = refused
        return Layout(draft, self._counts)

    def _move(self, pod: Pod, source: int, trial: dict[int, list[Pod]]) -> Resumable[bool]:
        if not self._roomy:
            return False
        evaluator = self._evaluators[pod.uid]
        usable = self._problem.feasible(evaluator, self._snapshot, Scope.NODE)
        if (codes := self._domains.get(pod.uid)) is not None:
            usable &= codes == codes[source]
        for at in self._roomy:
            if at != source and usable[at]:
                members = trial.get(at, self._members[at])
                if fits(evaluator, self._snapshot, at, row := self._row(at, members)):
                    trial[at] = [*members, structs.replace(pod, cards=evaluator.cards(row)[0])]
                    return True
                yield from self._problem.work.spend()
        return False

    def _hosts(self, at: int, members: list[Pod]) -> bool:
        row = self._row(at, []) if members else self._snapshot.row(at)
        for pod in members:
            evaluator = self._evaluators[pod.uid]
            if not row.admits(pod) or not fits(evaluator, self._snapshot, at, row):
                return False
            if pod.cards and not evaluator.allows(row, pod.cards):
                return False
            row = self._with_member(row, pod)
        return True

    def _has_room(self, at: int) -> bool:
        row = self._row(at, self._members[at])
        self._problem.work.charge(len(self._templates) / 100)
        return any(row.has_room(pod_set.requests) for pod_set in self._templates)

    def _row(self, at: int, members: list[Pod]) -> NodeRow:
        row = self._snapshot.row(at)
        self._problem.work.charge((len(row.pods) + len(members)) / 30)
        staying = (pod for pod in row.pods if pod.uid not in self._gone)
        if any(pod.shape.device_claims for pod in members):
            return reduce(self._with_member, members, NodeRow.of(row.node, (*staying,), row.holds))
        return NodeRow.of(row.node, (*staying, *members), row.holds)

    def _with_member(self, row: NodeRow, pod: Pod) -> NodeRow:
        chosen = self._evaluators[pod.uid].with_devices(pod, self._snapshot, row, alone=True)
        return row.with_pod(chosen or pod)
