"""The part of an explanation that comes from planning on a copy of the cluster."""

from msgspec import structs

from muster.cli.explain.report import Explanation, Start
from muster.cli.explain.target import Target
from muster.model.catalog import Job
from muster.model.errors import listed
from muster.model.pods import Pod
from muster.model.wire import timestamp
from muster.simulator.advice.levers import Change
from muster.simulator.advice.position import place_of
from muster.simulator.advice.search import Suggestion, suggest
from muster.simulator.cluster_copy import ClusterCopy, Goal, is_unbound
from muster.simulator.rehearsal import OutOfTimeError, Rehearsal
from muster.state.events import PodUpdated
from muster.state.views import key_of_job

_STARTS_NOW = (
    "On a copy of the cluster it starts at once. If it goes on waiting, the scheduler knows of "
    "something that no object shows, such as room that it holds for another gang, or a failed bind."
)
_NOTHING_HELPS = "None of the changes that were tried on a copy of the cluster lets it start."
_CHANGED = "It changed while the cluster was being read. Ask again."


def plan(answer: Explanation, target: Target, copy: ClusterCopy, rename: str | None) -> None:
    """Adds to the answer as it goes, so that what was found in time is kept."""
    goal, lead = _goal(target, copy)
    if not (goal.uids or goal.unit):
        answer.notes.append(_CHANGED)
        return
    try:
        if rename:
            _suggest_with_rename(answer, copy, goal, rename)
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
        _forecast(answer, rehearsal, goal, copy)
        _suggest(answer, copy, goal, [])
    except OutOfTimeError:
        answer.notes.append(
            "Time ran out, so other or smaller changes may help too. See --timeout."
        )


def _goal(target: Target, copy: ClusterCopy) -> tuple[Goal, Pod | None]:
    unbound = [pod for pod in copy.pods if is_unbound(pod)]
    source, unit = target.source, None
    if source and target.awaits_admission:
        unit = key_of_job(source.key) if isinstance(source, Job) else source.key
        ours = (pod for pod in unbound if pod.scheduler_name in copy.scheduler_names)
        pods = [pod for pod in ours if pod.owner_uid == source.uid]
    else:
        first = target.unbound[0]
        asked = next((pod for pod in unbound if pod.uid == first.uid), first).gang_key
        uids = {pod.uid for pod in target.unbound}
        # Until a gang has started, each member waits for what the whole does.
        started = any(p.node and not p.finished and p.gang_key == asked for p in copy.pods)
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
        gang = views.gang_of(lead)
        answer.place = place_of(views, gang.key, has_pods=True) if gang else None
    else:
        return
    if answer.reason is None:
        answer.reason, answer.message = str(reason), message
    else:
        answer.notes.append(f"Once Muster runs, it will still wait. {message}")


def _suggest(answer: Explanation, copy: ClusterCopy, goal: Goal, first: list[Change]) -> None:
    helped = False
    for found in suggest(copy, goal):
        helped = True
        if changes := [*first, *found.changes]:
            answer.suggestions.append(Suggestion(changes, found.evicts))
    if not helped:
        answer.notes.append(_NOTHING_HELPS)


def _suggest_with_rename(answer: Explanation, copy: ClusterCopy, goal: Goal, name: str) -> None:
    gangs = {pod.gang_key for pod in copy.pods if pod.uid in goal.uids}
    renamed = copy.holding(
        PodUpdated(structs.replace(each.pod, scheduler_name=name))
        if isinstance(each, PodUpdated) and each.pod.gang_key in gangs and not each.pod.node
        else each
        for each in copy.objects
    )
    members = (pod for pod in copy.pods if pod.gang_key in gangs and is_unbound(pod))
    wrong = tuple(pod.name for pod in members if pod.scheduler_name != name)
    text = f"Create {listed(wrong)} again with schedulerName: {name}"
    _suggest(answer, renamed, goal, [Change("SetSchedulerName", text, wrong, {"name": name})])
    answer.planned = True


def _forecast(answer: Explanation, rehearsal: Rehearsal, goal: Goal, copy: ClusterCopy) -> None:
    for_suggestions = copy.seconds_left() * 2 / 3
    ended = rehearsal.play_until(
        lambda: rehearsal.has_met(goal) or copy.seconds_left() < for_suggestions
    )
    if ended and not rehearsal.has_met(goal):
        answer.notes.append("There was no time to work out when it will start. See --timeout.")
    elif ended:
        seconds = max(round(rehearsal.elapsed), 1)
        evicts = rehearsal.evicted_for(goal.uids)
        answer.expected_start = Start(seconds, timestamp(copy.now + seconds), evicts)
