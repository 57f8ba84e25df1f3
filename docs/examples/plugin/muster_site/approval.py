"""Holds back big gangs until someone has signed them off."""

from collections.abc import Iterator

from muster.framework import (
    Action,
    Arguments,
    Cause,
    Framework,
    Options,
    Reason,
    Refusal,
    SchedulingContext,
    get_action,
    parse_arguments,
)

APPROVED_BY = "example.com/approved-by"


class _Options(Options, frozen=True):
    above_gpus: int = 64


class Approval(Action):
    """List it in place of `allocate`, to which it hands the gangs that may start."""

    def on_action_init(self, arguments: Arguments) -> None:
        self._above_gpus = parse_arguments(arguments, _Options).above_gpus
        self._allocate = get_action("allocate")()
        self._allocate.on_action_init({})

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None] | None:
        pods = [pod for demand in context.demands for pod in demand.pods]
        gpus = sum(pod.requests.get("nvidia.com/gpu", 0) for pod in pods)
        if gpus <= self._above_gpus or any(APPROVED_BY in pod.annotations for pod in pods):
            return self._allocate.execute(framework, context)
        message = f"A gang of over {self._above_gpus} GPUs needs the annotation {APPROVED_BY}."
        # No change in the cluster can help, and an edit of one of its pods always wakes a gang.
        context.outcome = Refusal(Cause(Reason.REFUSED, message))
        return None
