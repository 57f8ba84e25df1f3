"""Finds the smallest changes that let a gang start, by planning each on a copy.

Levers that are enough alone are each turned down as far as they go. If there is none, all are
pulled at once, and then let go one by one. Others that wait are on the copy too, and take what is
theirs first.
"""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct, structs

from muster.model.pods import Pod
from muster.model.resources import total
from muster.simulator.advice import backlog, capacity, constraints, front, members, quotas
from muster.simulator.advice.levers import Case, Change, Lever, only
from muster.simulator.cluster_copy import ClusterCopy, Goal, is_unbound
from muster.simulator.rehearsal import Eviction, OutOfTimeError, Rehearsal


class Suggestion(Struct, frozen=True):
    changes: list[Change]  # All of them together.
    evicts: list[Eviction]


class _Start(Struct, frozen=True):
    """A trial in which the gang started."""

    suggestion: Suggestion
    bound: list[Pod]  # Up to the gang's own.


def suggest(copy: ClusterCopy, goal: Goal, loaded: Rehearsal | None = None) -> Iterator[Suggestion]:
    """Each is enough by itself. One with no changes means that none is needed.

    `loaded` is a timed rehearsal of the copy that has been neither played nor met the goal.
    """
    if loaded is None or loaded.depends_on_time:
        loaded = as_it_is = Rehearsal(copy, timed=False)
        if as_it_is.play_until(lambda: as_it_is.has_met(goal)):
            yield Suggestion([], as_it_is.evicted_for(goal.uids))
            return
    case = _case(copy, goal, loaded)
    search = _Search(case)
    levers, enough = list(_levers(case)), False
    for lever in levers:
        if least := search.smallest({}, lever):
            enough = enough or lever.combines
            yield least[1].suggestion
    if not enough:
        yield from search.combined([lever for lever in levers if lever.combines])
    if copy.seconds_left() <= 0:
        raise OutOfTimeError


def _case(copy: ClusterCopy, goal: Goal, as_it_is: Rehearsal) -> Case:
    views = as_it_is.state.views
    unbound = [views.as_member(views.amended(pod)) for pod in copy.pods if is_unbound(pod)]
    gangs = {pod.gang_key for pod in unbound if pod.uid in goal.uids}
    pods = sorted((pod for pod in unbound if pod.gang_key in gangs), key=lambda pod: pod.name)
    gang = views.gang_of(pods[0]) if pods else goal.unit and views.gang(goal.unit)
    status = views.status(gang) if gang else None
    group = status.pod_group if status else None
    if suspended := views.suspended.get(goal.unit) if goal.unit else None:
        queue = suspended.workload.unit.tenant
    else:
        stated = status.spec.queue if status else pods[0].settings.queue
        queue = views.accounts.tree.queue_for(stated, pods[0].namespace)
    has_pods = gang and gang.members.all
    return Case(copy, goal, views, pods, group, queue, status if has_pods else None)


def _levers(case: Case) -> Iterator[Lever]:
    """In the order in which they are shown. A later one is let go sooner."""
    views = case.views
    waiting = [views.amended(pod) for pod in case.copy.pods if is_unbound(pod)]
    waiting += (pod for each in views.gangs() for pod in views.status(each).expected)
    gang = views.gang_of(case.pods[0]) if case.pods else None
    needed = views.status(gang).needed if gang else 0
    if case.pods:
        waiting += case.pods[-1:] * min(max(needed - len(case.pods), 0), members.MOST_NEW_MEMBERS)
    costs = [views.most_cost(pod) for pod in waiting]

    yield from members.completing(case)
    yield from quotas.opening_queue(case)
    yield from quotas.raising_bounds(case, total([*costs, *(u.resources for u in views.units())]))
    if case.pods:
        yield from constraints.relaxing(case)
        if gang is None:  # A suspended Job's, whose pods are all alike.
            needed = case.pods[0].settings.min_member or len(case.pods)
        by_turn = sorted(case.pods, key=lambda pod: (not pod.leads, pod.created))
        yield from capacity.adding_room(case, [*by_turn[: max(needed, 1)], *case.expected])
        yield from capacity.adding_nodes(case, len(waiting))
        yield from capacity.sharing_cards(case)
    yield from members.lowering_quorum(case)
    yield from members.raising_priority(case)
    key = case.goal.unit or case.pods[0].gang_key
    if move := front.to_the_front(views, case.queue, key, case.copy.now):
        yield only(move, combines=False)


class _Search:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._far_back = backlog.far_back(case)

    def combined(self, levers: list[Lever]) -> Iterator[Suggestion]:
        pulled = {lever: lever.most for lever in levers}
        if len(levers) < 2 or not (best := self.trial(pulled)):
            return
        with suppress(OutOfTimeError):
            # A smaller amount of one can make another needless, or let it shrink in turn.
            settled = False
            while not settled:
                before = dict(pulled)
                for lever in reversed(list(pulled)):
                    others = {each: amount for each, amount in pulled.items() if each is not lever}
                    if found := self.trial(others):
                        pulled, best = others, found
                for lever, amount in pulled.items():
                    if amount > 1 and (smaller := self.smallest(pulled, lever, amount - 1)):
                        pulled[lever], best = smaller
                settled = pulled == before
        yield best.suggestion

    def smallest(
        self, pulled: dict[Lever, int], lever: Lever, most: int | None = None
    ) -> tuple[int, _Start] | None:
        """An amount that is enough, such that one step less is not."""
        too_little, enough = 0, most or lever.most
        if not (best := self.trial(pulled | {lever: enough})):
            return None
        taken = lever.taken_by(best.bound) if lever.taken_by else 0
        # A little may do where a rival that took much then fits no longer.
        likely = (1, 4, 16, taken, taken - 1) if 0 < taken <= enough else (1, enough - 1)
        with suppress(OutOfTimeError):  # What is enough is worth telling, even if less might do.
            while enough - too_little > 1:
                # Then from below, since the most can be far more than is needed.
                otherwise = min(4 * too_little, (too_little + enough) // 2)
                amount = next((each for each in likely if too_little < each < enough), otherwise)
                if found := self.trial(pulled | {lever: amount}):
                    enough, best = amount, found
                else:
                    too_little = amount
        return enough, best

    def trial(self, pulled: dict[Lever, int]) -> _Start | None:
        copy, goal = self._case.copy, self._case.goal
        moves = [lever.at(amount) for lever, amount in pulled.items()]
        objects = copy.objects
        for move in reversed(moves):  # New members come last, so they are like the changed ones.
            objects = move.edit(objects)
        config = next((move.config for move in moves if move.config), copy.config)
        copy = structs.replace(copy, objects=objects, config=config)
        few_rivals = self._far_back and copy.holding(backlog.without(objects, self._far_back))
        if (few_rivals and not _met(few_rivals, goal)) or not (rehearsal := _met(copy, goal)):
            return None
        changes = [change for move in moves for change in move.changes]
        suggestion = Suggestion(changes, rehearsal.evicted_for(goal.uids))
        return _Start(suggestion, rehearsal.bound_up_to(goal))


def _met(copy: ClusterCopy, goal: Goal) -> Rehearsal | None:
    rehearsal = Rehearsal(copy, timed=False)
    return rehearsal if rehearsal.play_until(lambda: rehearsal.has_met(goal)) else None
