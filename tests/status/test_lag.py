import anyio
from prometheus_client import CollectorRegistry

from muster.runtime.lag import Lag
from muster.state.events import BindSucceeded
from tests.support.core import Core
from tests.support.manifests import node, pod
from tests.support.waiting import eventually


async def test_watch_lag_runs_until_the_watch_shows_the_bind_and_not_just_the_answer():
    core, registry = Core(node("n")), CollectorRegistry()
    core.answers = False
    core.add(pod("p"))
    [bind] = core.unanswered
    core.state.apply(BindSucceeded(bind.plan_id, bind.pod.uid, "n"), core.now)

    def samples(name):
        return registry.get_sample_value(f"muster_{name}_lag_seconds_count")

    lag = Lag(core.state, registry)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lag.run)
        lag.offer(bind)
        await eventually(lambda: samples("event_loop"))
        assert samples("watch") == 0
        shown = {"metadata": {"annotations": bind.annotations}, "spec": {"nodeName": "n"}}
        core.patch("Pod", "p", shown)
        await eventually(lambda: samples("watch") == 1)
        tasks.cancel_scope.cancel()
