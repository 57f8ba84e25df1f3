"""An action that places pods by itself, and one that wraps a built-in one."""

from collections.abc import Iterator

import numpy as np

from muster.framework import (
    Action,
    Arguments,
    Cause,
    Change,
    Framework,
    Options,
    Plan,
    Reason,
    Refusal,
    SchedulingContext,
    get_action,
    parse_arguments,
)


class _Options(Options, frozen=True):
    most_pods: int


class Direct(Action):
    """Takes the place of `allocate`, and puts pods labelled `direct` on the last node by name."""

    def on_action_init(self, arguments: Arguments) -> None:
        self._most_pods = parse_arguments(arguments, _Options).most_pods
        self._allocate = get_action("allocate")()
        self._allocate.on_action_init({})
        self._running = False

    def initialize(self) -> None:
        assert not self._running
        self._running = True

    def uninitialize(self) -> None:
        self._running = False

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None] | None:
        assert self._running
        pods = [pod for demand in context.demands for pod in demand.pods]
        if not all("direct" in pod.labels for pod in pods):
            return self._allocate.execute(framework, context)
        if sum(demand.needed for demand in context.demands) <= self._most_pods:
            return self._place(framework, context, pods)
        cause = Cause(Reason.REFUSED, "That is too many pods to place directly.")
        context.outcome = Refusal(cause, wake_on=Change.NONE, back_off=False, retry=False)
        return None

    def _place(self, framework: Framework, context: SchedulingContext, pods) -> Iterator[None]:
        draft = context.snapshot
        for pod in pods:
            cause = pod.problem or framework.pre_predicate(pod)
            feasible = [] if cause else np.flatnonzero(framework.judge(pod).feasible(draft))
            if not len(feasible):
                refusal = framework.refusal(cause or Cause(Reason.UNSCHEDULABLE, "No direct way."))
                assert isinstance(refusal.wake_on, Change)
                assert {refusal.back_off, refusal.retry} <= {False, True}
                context.outcome = Refusal(refusal.cause, refusal.wake_on)
                return
            name = max(draft.row(int(index)).node.name for index in feasible)
            index, before = draft.locate(name), draft
            draft = draft.with_pod(pod, index)
            assert draft.without([(pod, name)]).row(index).pods == before.row(index).pods
            yield
        assert len(draft.placed) == len(pods)
        plan = Plan(placements=framework.bind_contexts(draft))
        assert [each.pod.uid for each in plan.placements] == [pod.uid for pod in pods]
        context.outcome = plan


class WrappedPreempt(Action):
    def on_action_init(self, arguments: Arguments) -> None:
        self._preempt = get_action("preempt")()
        self._preempt.on_action_init(arguments)

    def execute(self, framework: Framework, context: SchedulingContext) -> Iterator[None]:
        self._preempt.initialize()
        yield from self._preempt.execute(framework, context) or ()
        self._preempt.uninitialize()
