"""Gathers an explanation: what the object says, who would schedule it, and then what plans show."""

import time

from muster.cli.copying import copy_of, published_config, read_objects
from muster.cli.explain.planning import plan
from muster.cli.explain.report import Explanation, Phase
from muster.cli.explain.subjects import Subject, find_subject, own_word
from muster.cli.terminal import spoken_duration
from muster.cli.unserved import NOT_RUNNING, Unserved, is_answered, why_unserved
from muster.kube.reading import Reader
from muster.kube.schedulers import Scheduler, Schedulers, find_schedulers
from muster.model.catalog import Job, Template
from muster.model.errors import InputError, quoted
from muster.model.gangs import PodGroup
from muster.model.pods import Pod
from muster.simulator.advice.levers import counted, listed
from muster.simulator.cluster_copy import is_unbound


async def survey(
    reader: Reader, name: str, namespace: str | None, home: str | None, timeout_seconds: float
) -> Explanation:
    subject, neighbours = await find_subject(reader, name, namespace)
    gang = next((pod.membership.name for pod in subject.pods if pod.membership), None)
    answer = Explanation(subject.kind, subject.namespace, subject.name, Phase.WAITING, gang)
    if not subject.waits:
        answer.state, answer.message = _at_rest(subject)
        return answer
    answer.reported = await own_word(reader, subject)
    schedulers = await find_schedulers(reader, home)
    asked = _scheduler_name(subject, neighbours, schedulers)
    answered = any(is_answered(pod) for pod in neighbours if pod.scheduler_name == asked)
    unserved = why_unserved(asked, schedulers, answered=answered)
    if unserved and (unserved.reason == NOT_RUNNING or not answer.reported or not answered):
        answer.reason, answer.message = unserved.reason, unserved.message
    rename = unserved.meant if unserved and subject.unbound else None
    try:
        scheduler = _planner(schedulers, rename or asked, unserved, answer)
        config, names = published_config(scheduler), scheduler.published.scheduler_names
        objects = await read_objects(reader, scheduler)
    except InputError as error:
        answer.notes.append(f"No plan was made: {error}.")
    else:
        plan(answer, subject, copy_of(objects, config, names, timeout_seconds), rename)
    if answer.reason is None and answer.reported:
        answer.reason, answer.message = answer.reported.reason, answer.reported.message
    elif answer.reason is None:
        answer.reason, answer.message = "NotSeen", _silence(subject, asked)
    return answer


def _scheduler_name(subject: Subject, neighbours: list[Pod], schedulers: Schedulers) -> str:
    if subject.unbound:
        # One member with another name keeps its whole gang waiting, so that is the one to ask for.
        gang = subject.unbound[0].gang_key
        members = (p for p in neighbours if p.gang_key == gang and is_unbound(p))
        names = sorted({pod.scheduler_name for pod in members})
        return min(names, key=lambda name: name in schedulers.names)
    # Any Muster admits a Job, whichever scheduler its pods name.
    wanted: tuple[str, ...] = ()
    match subject.source:
        case PodGroup(usual_schedulers=usual, names_muster=False):
            return next((name for name in usual if name in schedulers.names), usual[0])
        case Job(submission=queued) if queued and isinstance(queued.template, Template):
            wanted = (queued.template.pod.scheduler_name,)
    ours = (name for each in schedulers.found for name in each.published.scheduler_names)
    return next((name for name in wanted if name in schedulers.names), next(ours, "muster"))


def _planner(
    schedulers: Schedulers, name: str, unserved: Unserved | None, answer: Explanation
) -> Scheduler:
    named = schedulers.answering_to(name)
    if not named:
        if unserved and unserved.reason != NOT_RUNNING and schedulers.found:
            raise InputError(f"Muster does not answer to {quoted(name)}")
        raise InputError(schedulers.blind_spot or "no Muster has published its config")
    first = named[0]
    if first.running is None:
        answer.notes.append(f"Whether Muster runs is unknown: {first.evidence}.")
    elif first.running and len(named) > 1:
        answer.notes.append(
            f"Several Musters answer to {name}: {listed([str(each) for each in named])}. This is "
            "the plan of the first. See --scheduler-namespace."
        )
    elif not first.running and unserved and unserved.reason != NOT_RUNNING:
        answer.notes.append(f"Muster ({first}) is not running either: {first.evidence}.")
    return first


def _silence(subject: Subject, name: str) -> str:
    if not subject.unbound:
        return "It waits for admission, and no scheduler's word on it can be read."
    age = spoken_duration(max(time.time() - min(pod.created for pod in subject.unbound), 1))
    return (
        f"No scheduler has said anything of it in the {age} since it was created. If that lasts, "
        f"none that answers to {quoted(name)} is running."
    )


def _at_rest(subject: Subject) -> tuple[Phase, str]:
    if alive := [pod for pod in subject.pods if _is_alive(pod)]:
        nodes = listed(sorted({pod.node for pod in alive}))
        return Phase.PLACED, f"Nothing waits for a node: {counted(len(alive), 'pod')} on {nodes}."
    if subject.pods:
        return Phase.FINISHED, "Every pod has ended, or is being deleted."
    match subject.source:
        case PodGroup(spec=spec):
            need = f" It needs {spec.min_member} to start." if spec.min_member else ""
            return Phase.EMPTY, f"No pod names this PodGroup.{need}"
        case Job(submission=submission) if submission and submission.suspended:
            return Phase.EMPTY, "It was suspended after it began, so is not Muster's to resume."
        case Job(submission=None):
            return Phase.EMPTY, (
                "It has no pods. If it is suspended, Muster resumes it only if it has the label "
                "muster.dev/queue. If not, it has ended, or its Events say why no pod was created."
            )
    return Phase.EMPTY, "It is admitted, but has no pods. Its Events say why none was created."


def _is_alive(pod: Pod) -> bool:
    return bool(pod.node) and not (pod.finished or pod.terminating)
