"""The part of an explanation that comes from planning on a copy of the cluster."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import structs

from muster.cli.explain.report import Explanation, Start
from muster.cli.explain.target import Target
from muster.cli.terminal import short_duration
from muster.model.catalog import Job
from muster.model.errors import listed
from muster.model.pods import Pod
from muster.model.wire import timestamp
from muster.simulator.advice.front import to_the_front
from muster.simulator.advice.levers import Change
from muster.simulator.advice.position import place_of
from muster.simulator.advice.search import Suggestion, suggest
from muster.simulator.cluster_copy import ClusterCopy, Goal, is_unbound
from muster.simulator.rehearsal import OutOfTimeError, Rehearsal
from muster.state.events import PodUpdated
from muster.state.views import Views, key_of_job

_STARTS_NOW = (
    "On a copy of the cluster it starts at once. If it goes on waiting, the scheduler knows of "
    "something that no object shows, such as room that it holds for another gang, or a failed bind."
)
_NOTHING_HELPS = "None of the changes that were tried on a copy of the cluster lets it start."
_HELD_ON_A_COPY = "The scheduler may hold other nodes than the copy does. Its status page has them."
_CHANGED = "It changed while the cluster was being read. Ask again."
_TIME_RAN_OUT = "Time ran out, so other or smaller changes may help too. See --timeout."
_NO_START = "There was no time to work out when it will start."
_SHARE_FOR_THE_START = 0.1  # Of the time, which the search for suggestions must leave.


def plan(
    answer: Explanation, target: Target, known: list[Pod], copy: ClusterCopy, rename: str | None
) -> None:
    """Adds to the answer as it goes, so that what was found in time is kept.

    The `known` pods are each in their gang, which the pods of a copy may not name.
    """
    gangs = {pod.uid: pod.membership for pod in known}
    pods = [structs.replace(p, membership=gangs[p.uid]) if p.uid in gangs else p for p in copy.pods]
    goal, lead = _goal(target, pods, copy.scheduler_names)
    if not (goal.uids or goal.unit):
        answer.notes.append(_CHANGED)
        return
    with _noting_timeout(answer):
        if rename:
            _suggest_with_rename(answer, pods, copy, goal, rename)
            return
        rehearsal = Rehearsal(copy, timed=True)
        answer.planned = True
        if rehearsal.has_met(goal):
            if answer.reason is None:
                answer.expected_start = Start(0, timestamp(copy.now), [])
            answer.notes.append(
                _STARTS_NOW if answer.reason is None else "Once Muster runs, it starts at once."
            )
            return
        _diagnose(answer, rehearsal, goal, lead)
        _offer_front(answer, rehearsal.state.views, goal, lead, copy.now)
        spare = copy.seconds_left() * _SHARE_FOR_THE_START
        sooner = structs.replace(copy, seconds_left=lambda: copy.seconds_left() - spare)
        with _noting_timeout(answer):
            _suggest(answer, suggest(sooner, goal, rehearsal), [])
        _forecast(answer, rehearsal, goal, copy.now)


@contextmanager
def _noting_timeout(answer: Explanation) -> Iterator[None]:
    try:
        yield
    except OutOfTimeError:
        if _TIME_RAN_OUT not in answer.notes:
            answer.notes.append(_TIME_RAN_OUT)


def find_holds(answer: Explanation, member: Pod, copy: ClusterCopy) -> None:
    """A new leader holds room for a running gang's later stages again, and so does a copy."""
    with suppress(OutOfTimeError):
        _note_holds(answer, Rehearsal(copy, timed=True).state.views, member)
        answer.planned = True


def _note_holds(answer: Explanation, views: Views, member: Pod) -> None:
    if gang := views.gang_of(member):
        answer.stages = views.outline(gang, with_holds=True).stages
    if any(each.held_on for each in answer.stages):
        answer.notes.append(_HELD_ON_A_COPY)


def _goal(target: Target, every: list[Pod], names: tuple[str, ...]) -> tuple[Goal, Pod | None]:
    unbound = [pod for pod in every if is_unbound(pod)]
    source, unit = target.source, None
    if target.owner and target.awaits_admission:
        unit, pods = key_of_job(target.owner.key), list[Pod]()
    elif source and target.awaits_admission:
        unit = key_of_job(source.key) if isinstance(source, Job) else source.key
        ours = (pod for pod in unbound if pod.scheduler_name in names)
        pods = [pod for pod in ours if pod.owner_uid == source.uid]
    else:
        asked = target.unbound[0].gang_key
        uids = {pod.uid for pod in target.unbound}
        # Until a gang has started, each member waits for what the whole does.
        started = any(p.node and not p.finished and p.gang_key == asked for p in every)
        pods = [p for p in unbound if p.gang_key == asked and (p.uid in uids or not started)]
        own = [pod for pod in pods if pod.uid in uids]
        pods = own if all(pod.gated for pod in own) else pods
    lead = min(pods, key=lambda pod: (pod.gated, pod.created, pod.name), default=None)
    return Goal(frozenset(pod.uid for pod in pods), unit), lead


def _diagnose(answer: Explanation, rehearsal: Rehearsal, goal: Goal, lead: Pod | None) -> None:
    views = rehearsal.state.views
    suspended = views.suspended.get(goal.unit) if goal.unit else None
    if suspended and suspended.cause:
        reason, message = str(suspended.cause.reason), suspended.cause.message
        answer.place = place_of(views, suspended.workload.key, has_pods=False)
    elif lead:
        reason, message = rehearsal.why_unbound(lead)
        _note_holds(answer, views, lead)
        gang = views.gang_of(lead)
        answer.place = place_of(views, gang.key, has_pods=True) if gang else None
    else:
        return
    if answer.reason is None:
        answer.reason, answer.message = str(reason), message
    else:
        answer.notes.append(f"Once Muster runs, it will still wait. {message}")


def _offer_front(
    answer: Explanation, views: Views, goal: Goal, lead: Pod | None, now: float
) -> None:
    """Even where that is not enough to start it now, it gets the next room that comes free."""
    place, gang = answer.place, views.gang_of(lead) if lead else None
    key = goal.unit or (gang.key if gang and not gang.wait.unfit else None)
    if (
        place
        and place.position > 1
        and key
        and (move := to_the_front(views, place.queue, key, now))
    ):
        [answer.to_front] = move.changes


def _suggest(answer: Explanation, suggestions: Iterator[Suggestion], first: list[Change]) -> None:
    helped = False
    for found in suggestions:
        if first and any(each.command for each in found.changes):
            continue  # A front is only for work that exists already.
        helped = True
        if changes := [*first, *found.changes]:
            answer.suggestions.append(Suggestion(changes, found.evicts))
    if not helped:
        answer.notes.append(_NOTHING_HELPS)


def _suggest_with_rename(
    answer: Explanation, pods: list[Pod], copy: ClusterCopy, goal: Goal, name: str
) -> None:
    gangs = {pod.gang_key for pod in pods if pod.uid in goal.uids}
    members = [pod for pod in pods if pod.gang_key in gangs and is_unbound(pod)]
    uids = {pod.uid for pod in members}
    renamed = copy.holding(
        PodUpdated(structs.replace(each.pod, scheduler_name=name))
        if isinstance(each, PodUpdated) and each.pod.uid in uids
        else each
        for each in copy.objects
    )
    wrong = tuple(pod.name for pod in members if pod.scheduler_name != name)
    text = f"Create {listed(wrong)} again with schedulerName: {name}"
    _suggest(
        answer,
        suggest(renamed, goal),
        [Change("SetSchedulerName", text, wrong, {"name": name}, resubmit=True)],
    )
    answer.planned = True


def _forecast(answer: Explanation, rehearsal: Rehearsal, goal: Goal, now: float) -> None:
    with suppress(OutOfTimeError):
        if not rehearsal.play_until(lambda: rehearsal.has_met(goal)):
            return
    if rehearsal.has_met(goal):
        seconds = max(round(rehearsal.elapsed), 1)
        evicts = rehearsal.evicted_for(goal.uids)
        answer.expected_start = Start(seconds, timestamp(round(now + rehearsal.elapsed)), evicts)
    else:
        least = f" The wait is at least {short_duration(rehearsal.elapsed)}."
        answer.notes.append(f"{_NO_START}{least if rehearsal.elapsed >= 1 else ''} See --timeout.")
