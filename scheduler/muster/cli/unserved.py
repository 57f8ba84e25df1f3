"""Says why no scheduler has taken up a pod, for `explain` and `doctor` alike."""

import difflib

from msgspec import Struct

from muster.kube.schedulers import Schedulers
from muster.model.errors import quoted
from muster.model.pods import Pod

DEFAULT_SCHEDULER = "default-scheduler"
NOT_RUNNING = "SchedulerNotRunning"
MISSPELT = "SchedulerNameMisspelt"
OTHER = "OtherScheduler"

_GATED = "SchedulingGated"
_USUAL_NAME = "muster"
_LEAST_LIKENESS = 0.75


class Unserved(Struct, frozen=True):
    reason: str
    message: str
    meant: str | None = None  # The name that was probably meant.


def is_answered(pod: Pod) -> bool:
    """Whether a scheduler has bound it, or has said why not. The API server speaks of gates."""
    return bool(pod.node) or (pod.unscheduled is not None and pod.unscheduled[0] != _GATED)


def why_unserved(name: str, schedulers: Schedulers, *, answered: bool) -> Unserved | None:
    """None if a Muster that answers to the name runs, or may for all that we can see.

    `answered` is whether any pod with this name is.
    """
    if named := schedulers.answering_to(name):
        if named[0].running is not False:
            return None
        return Unserved(NOT_RUNNING, f"Muster ({named[0]}) is not running: {named[0].evidence}.")
    if not schedulers.found and name == _USUAL_NAME:
        if schedulers.blind_spot:
            return None
        message = (
            "Muster is not running: none has ever led in this cluster, or it may not publish "
            "its ConfigMap."
        )
        return Unserved(NOT_RUNNING, message)
    running = (each for each in schedulers.found if each.running is not False)
    ours = sorted(
        {n for each in running for n in each.published.scheduler_names} or schedulers.names
    )
    known = [*(ours or [_USUAL_NAME]), DEFAULT_SCHEDULER]
    close = difflib.get_close_matches(name, known, n=1, cutoff=_LEAST_LIKENESS)
    if close and close != [name] and not answered:
        message = (
            f"The schedulerName {quoted(name)} looks like a misspelling of {quoted(close[0])}."
        )
        return Unserved(MISSPELT, message, close[0])
    if schedulers.blind_spot and name != DEFAULT_SCHEDULER:
        return None
    message = f"The schedulerName is {quoted(name)}, "
    message += f"but Muster answers to {', '.join(ours)}." if ours else "which is not Muster's."
    if answered:
        return Unserved(OTHER, message)
    message += " No scheduler of that name shows any sign of running."
    return Unserved(OTHER, message, ours[0] if ours else None)
