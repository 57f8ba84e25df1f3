"""Every committed cycle gets its trace, however its plan ends."""

from muster.state.effects import BindPod
from tests.support.manifests import gang, pod, sliced_node
from tests.traces.traced import Traced


def test_a_plan_that_ends_while_a_bind_waits_for_its_turn_is_traced():
    core = Traced(sliced_node("n", 2))
    core.kubelets_run = False
    core.add_in_turn(pod("first", 1), pod("next", 1))
    core.recorder.end_dropped_plans(core.state.wants_step)
    assert (list(core.bound), core.tracer.recent("default/next")) == (["first"], [])

    core.delete("Pod", "next")
    core.recorder.end_dropped_plans(core.state.wants_step)

    assert core.last("next").outcome == "conflict"


def test_such_a_trace_waits_for_the_binds_that_went_out():
    core = Traced(sliced_node("n", 2))
    core.kubelets_run = False
    ended, core.recorder.bind_ended = core.recorder.bind_ended, lambda *_: None
    core.add(*gang("g", [1, 1]))
    [bind] = core.emitted(BindPod)
    core.recorder.bind_queued(bind)
    core.delete("Pod", "g-0", "g-1")
    core.recorder.end_dropped_plans(core.state.wants_step)
    assert core.tracer.recent("default/g") == []

    ended(bind, 0, None)
    core.recorder.end_dropped_plans(core.state.wants_step)

    assert (core.last("g").outcome, len(core.last("g").binds)) == ("conflict", 1)
