"""Builds an explanation from an object's conditions, its scheduler and a plan on a cluster copy."""

import time
from contextlib import suppress

from muster.cli.copying import copy_of, published_config, read_objects
from muster.cli.explain.evictions import PastEviction
from muster.cli.explain.lookup import find_target
from muster.cli.explain.members import members_of
from muster.cli.explain.planning import find_holds, plan
from muster.cli.explain.published import add_published
from muster.cli.explain.report import Explanation, Phase
from muster.cli.explain.reported import reported_cause
from muster.cli.explain.target import Kind, Target, is_alive
from muster.cli.fragile_work import fragile_work
from muster.cli.scheduler_name import (
    NOT_RUNNING,
    NameProblem,
    scheduler_name_problem,
    seen_by_scheduler,
)
from muster.cli.terminal import short_duration
from muster.framework import Framework
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader
from muster.kube.schedulers import Scheduler, Schedulers, find_schedulers
from muster.kube.wire.tenant_status import CONFIG_MAP
from muster.model.catalog import Job, Template
from muster.model.errors import InputError, counted, listed, quoted
from muster.model.gangs import PodGroup
from muster.model.pods import Pod
from muster.model.scheduler_names import MUSTER
from muster.simulator.cluster_copy import ClusterCopy, is_unbound

_NOT_OURS = (
    "It is suspended. Muster resumes only one that names a queue, is not Kueue's and has never run."
)


async def diagnose(
    reader: Reader,
    name: str,
    namespace: str | None,
    scheduler_namespace: str | None,
    timeout_seconds: float,
) -> Explanation:
    target, namespace_pods, views = await find_target(reader, name, namespace, scheduler_namespace)
    answer = Explanation(
        target.kind, target.namespace, target.name, Phase.WAITING, gangs=target.gangs
    )
    if (member := target.member) and (gang := views.gang_of(member)):
        outline = views.outline(gang, with_holds=False)
        answer.gang, answer.stages, answer.tree = gang.key.name, outline.stages, outline.tree
    answer.members = await members_of(reader, list(filter(is_alive, target.pods)))
    pod_name = target.name if target.kind == Kind.POD else ""
    answer.evictions = [PastEviction.of(each, pod_name) for each in target.evictions or ()]
    if not target.waits:
        answer.state, answer.message = _state_if_evicted(target) or _state_when_not_waiting(target)
        if target.evictions is None and answer.state is Phase.EMPTY:
            answer.notes.append(f"It may have been evicted: {CONFIG_MAP} cannot be read.")
        answer.notes += await _eviction_warnings(reader, target, namespace_pods)
        if member and is_alive(member) and answer.stages:
            schedulers = await find_schedulers(reader, scheduler_namespace)
            asked = member.scheduler_name
            if copy := await _copy(
                reader, schedulers, asked, None, answer, target, timeout_seconds
            ):
                find_holds(answer, member, copy)
        return answer
    answer.reported = await reported_cause(reader, target)
    schedulers = await find_schedulers(reader, scheduler_namespace)
    asked = _scheduler_name(target, namespace_pods, schedulers)
    answered = any(seen_by_scheduler(pod) for pod in namespace_pods if pod.scheduler_name == asked)
    problem = scheduler_name_problem(asked, schedulers, answered=answered)
    if problem and (problem.reason == NOT_RUNNING or not answer.reported or not answered):
        answer.reason, answer.message = problem.reason, problem.message
    rename = problem.meant if problem and target.unbound else None
    asked_of = rename or asked
    if copy := await _copy(reader, schedulers, asked_of, problem, answer, target, timeout_seconds):
        plan(answer, target, namespace_pods, copy, rename)
    if not (answer.planned or problem):
        await add_published(reader, answer, target, namespace_pods, is_tenant=not schedulers.found)
    if answer.reason is None and answer.reported:
        answer.reason, answer.message = answer.reported.reason, answer.reported.message
    elif answer.reason is None:
        answer.reason, answer.message = "NotSeen", _not_seen_message(target, asked)
    return answer


async def _copy(
    reader: Reader,
    schedulers: Schedulers,
    name: str,
    problem: NameProblem | None,
    answer: Explanation,
    target: Target,
    timeout_seconds: float,
) -> ClusterCopy | None:
    try:
        scheduler = _scheduler_to_copy(schedulers, name, problem, answer)
        config, names = published_config(scheduler), scheduler.published.scheduler_names
        objects = await read_objects(reader, scheduler, Framework(config), target.to_place)
    except InputError as error:
        answer.notes.append(f"No plan was made: {error}.")
        return None
    return copy_of(objects, config, names, timeout_seconds)


async def _eviction_warnings(reader: Reader, target: Target, pods: list[Pod]) -> list[str]:
    own = {pod.uid for pod in target.pods if pod.placement and is_alive(pod)}
    if not own:
        return []
    with suppress(ForbiddenError):
        pods = await reader.pods(EVERYWHERE)  # Other namespaces may use the same guarantee.
    try:
        found = await fragile_work(reader, pods)
    except ForbiddenError:
        return []
    return [
        f"It runs on borrowed quota. If evicted, {outcome}"
        for outcome, fragile in found.items()
        if any(pod.uid in own for pod in fragile)
    ]


def _scheduler_name(target: Target, namespace_pods: list[Pod], schedulers: Schedulers) -> str:
    if target.unbound:
        # One member with a foreign schedulerName keeps its whole gang waiting, so prefer that name.
        gang = target.unbound[0].gang_key
        members = (p for p in namespace_pods if p.gang_key == gang and is_unbound(p))
        names = sorted({pod.scheduler_name for pod in members})
        return min(names, key=lambda name: name in schedulers.names)
    # Any Muster admits a Job, whichever scheduler its pods name.
    wanted: tuple[str, ...] = ()
    match target.source:
        case PodGroup(usual_schedulers=usual, names_muster=False):
            return next((name for name in usual if name in schedulers.names), usual[0])
        case Job(workload=queued) if queued and isinstance(queued.template, Template):
            wanted = (queued.template.pod.scheduler_name,)
    ours = (name for each in schedulers.found for name in each.published.scheduler_names)
    return next((name for name in wanted if name in schedulers.names), next(ours, MUSTER))


def _scheduler_to_copy(
    schedulers: Schedulers, name: str, problem: NameProblem | None, answer: Explanation
) -> Scheduler:
    named = schedulers.answering_to(name)
    if not named:
        if problem and problem.reason != NOT_RUNNING and schedulers.found:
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
    elif not first.running and problem and problem.reason != NOT_RUNNING:
        answer.notes.append(f"Muster ({first}) is not running either: {first.evidence}.")
    return first


def _not_seen_message(target: Target, name: str) -> str:
    if not target.unbound:
        return "It waits for admission, and no scheduler's word on it can be read."
    age = short_duration(max(time.time() - min(pod.created for pod in target.unbound), 1))
    return (
        f"No scheduler has said anything of it in the {age} since it was created. If that lasts, "
        f"none that answers to {quoted(name)} is running."
    )


def _state_if_evicted(target: Target) -> tuple[Phase, str] | None:
    """None if it has run since, or may have."""
    if not target.evictions:
        return None
    last, job = target.evictions[0], target.source
    if target.pods:
        went = all(pod.terminating and last.pod(pod.name) for pod in target.pods)
        return (Phase.EVICTED, "Every pod is being deleted.") if went else None
    if isinstance(job, Job) and (job.complete or (job.suspended and not job.evicted)):
        return None
    if target.kind != Kind.POD:
        ended = job.finished if isinstance(job, Job) else target.owner and target.owner.finished
        return Phase.EVICTED, "It has ended, and has no pods." if ended else "It has no pods."
    whose = f" For what runs or waits in its place, explain {last.name}." if last.gang else ""
    return Phase.EVICTED, f"The pod has gone.{whose}"


def _state_when_not_waiting(target: Target) -> tuple[Phase, str]:
    if alive := [pod for pod in target.pods if is_alive(pod)]:
        nodes = listed(sorted({pod.node for pod in alive}))
        return Phase.PLACED, f"Nothing waits for a node: {counted(len(alive), 'pod')} on {nodes}."
    if target.pods:
        return Phase.FINISHED, "Every pod has ended, or is being deleted."
    if target.only_recorded:
        return Phase.EMPTY, "It has no pods."
    if target.owner:
        why = _NOT_OURS if target.owner.suspended else "Its Events may say why."
        return Phase.EMPTY, f"It has no pods. {'It has ended.' if target.owner.finished else why}"
    match target.source:
        case PodGroup(spec=spec):
            need = f" It needs {spec.min_member} to start." if spec.min_member else ""
            return Phase.EMPTY, f"No pod names this PodGroup.{need}"
        case Job(workload=workload, suspended=True) if workload:
            return Phase.EMPTY, "It was suspended after it began, so is not Muster's to resume."
        case Job(workload=None):
            return Phase.EMPTY, (
                "It has no pods. If it is suspended, Muster resumes it only if it has the label "
                "muster.dev/queue. If not, it has ended, or its Events say why no pod was created."
            )
    return Phase.EMPTY, "It is admitted, but has no pods. Its Events say why none was created."
