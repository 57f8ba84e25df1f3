"""Diagnoses a pod's schedulerName for `explain` and `doctor`: stopped, misspelt or foreign."""

import difflib

from msgspec import Struct

from muster.kube.schedulers import Schedulers
from muster.model.errors import quoted
from muster.model.pods import Pod
from muster.model.scheduler_names import KUBE_SCHEDULER, MUSTER

NOT_RUNNING = "SchedulerNotRunning"
MISSPELT = "SchedulerNameMisspelt"
OTHER = "OtherScheduler"

_GATED = "SchedulingGated"
_MIN_SIMILARITY = 0.75


class NameProblem(Struct, frozen=True):
    reason: str
    message: str
    meant: str | None = None  # The name that was probably meant.


def seen_by_scheduler(pod: Pod) -> bool:
    """Whether a scheduler bound the pod or set its condition. The API server sets the gated one."""
    return bool(pod.node) or (pod.unscheduled is not None and pod.unscheduled[0] != _GATED)


def scheduler_name_problem(
    name: str, schedulers: Schedulers, *, answered: bool
) -> NameProblem | None:
    """None if a Muster with this scheduler name runs, or the caller lacks the rights to tell.

    `answered` says whether a scheduler has seen any pod with this schedulerName.
    """
    if named := schedulers.answering_to(name):
        if named[0].running is not False:
            return None
        return NameProblem(NOT_RUNNING, f"Muster ({named[0]}) is not running: {named[0].evidence}.")
    if not schedulers.found and name == MUSTER:
        if schedulers.blind_spot:
            return None
        message = (
            "Muster is not running: none has ever led in this cluster, or it may not publish "
            "its ConfigMap."
        )
        return NameProblem(NOT_RUNNING, message)
    running = (each for each in schedulers.found if each.running is not False)
    ours = sorted(
        {n for each in running for n in each.published.scheduler_names} or schedulers.names
    )
    known = [*(ours or [MUSTER]), KUBE_SCHEDULER]
    close = difflib.get_close_matches(name, known, n=1, cutoff=_MIN_SIMILARITY)
    if close and close != [name] and not answered:
        message = (
            f"The schedulerName {quoted(name)} looks like a misspelling of {quoted(close[0])}."
        )
        return NameProblem(MISSPELT, message, close[0])
    if schedulers.blind_spot and name != KUBE_SCHEDULER:
        return None
    message = f"The schedulerName is {quoted(name)}, "
    message += f"but Muster answers to {', '.join(ours)}." if ours else "which is not Muster's."
    if answered:
        return NameProblem(OTHER, message)
    message += " No scheduler of that name shows any sign of running."
    return NameProblem(OTHER, message, ours[0] if ours else None)
