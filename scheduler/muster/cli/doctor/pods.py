"""Finds the pending pods that no scheduler serves, and the borrowers that eviction would break."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator

from muster.cli.doctor.findings import Finding, Status
from muster.cli.fragile_work import fragile_work
from muster.cli.scheduler_name import OTHER, scheduler_name_problem, seen_by_scheduler
from muster.kube.reading import Reader
from muster.kube.schedulers import Schedulers
from muster.model.errors import InputError, listed, quoted
from muster.model.pods import Pod
from muster.simulator.cluster_copy import is_unbound

# A running scheduler has bound a pod, or given it a condition, within this time.
_PATIENCE_SECONDS = 60


async def check_pending_pods(
    pods: list[Pod] | InputError, schedulers: Schedulers
) -> AsyncIterator[Finding]:
    if isinstance(pods, InputError):
        raise pods
    answered = {pod.scheduler_name for pod in pods if seen_by_scheduler(pod)}
    pending: dict[str, list[Pod]] = defaultdict(list)
    for pod in filter(is_pending, pods):
        pending[pod.scheduler_name].append(pod)
    fine, overdue = True, time.time() - _PATIENCE_SECONDS
    for name, waiting in sorted(pending.items()):
        name_problem = scheduler_name_problem(name, schedulers, answered=name in answered)
        silent = [pod for pod in waiting if not pod.unscheduled]
        if name_problem and not (name_problem.reason == OTHER and name in answered):
            status, message = Status.FAILED, name_problem.message
        elif waiting := [pod for pod in silent if pod.created < overdue]:
            status = Status.WARNING
            message = f"The scheduler {quoted(name)} has said nothing of them for over a minute."
        elif silent and not any(each.running for each in schedulers.answering_to(name)):
            if not schedulers.blind_spot and not schedulers.answering_to(name):
                continue  # Another scheduler, which has been seen to work.
            status, waiting = Status.UNKNOWN, silent
            message = f"You may not see whether the scheduler {quoted(name)} runs."
        else:
            continue
        fine, names = False, [str(pod) for pod in waiting]
        yield Finding(status, f"Pending: {listed(names)}. {message}", names)
    if fine:
        yield Finding(Status.OK, "No pending pod names a scheduler that nobody runs.")


async def check_borrowers(reader: Reader, pods: list[Pod]) -> AsyncIterator[Finding]:
    for outcome, fragile in (await fragile_work(reader, pods)).items():
        names = sorted(map(str, fragile))
        yield Finding(Status.WARNING, f"Borrowing: {listed(names)}. If evicted, {outcome}", names)


def is_pending(pod: Pod) -> bool:
    return is_unbound(pod) and not pod.gated
