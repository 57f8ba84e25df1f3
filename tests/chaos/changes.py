"""What an administrator changes while the faults go on. Each is taken back after a few seconds.

None may break a rule, or leave a gang asleep once it is over. Each returns whether it was made.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import anyio

from muster.kube.client import ApiError
from tests.chaos.workload import NODES, QUEUES

_TEAMS = [each["metadata"]["name"] for each in QUEUES]


async def _set_for_a_while(run, queue, field, value):
    kind = "muster.dev/v1/Queue"
    await run.cluster.patch(kind, queue, {"spec": {field: value}})
    await anyio.sleep(run.random.uniform(1, 4))
    await run.cluster.patch(kind, queue, {"spec": {field: None}})
    return True


async def front_set(run):
    pods = [pod for job in run.checker.jobs.values() for pod in job.pending if pod.queue in _TEAMS]
    if not pods:
        return False
    pod = run.random.choice(pods)
    front = {"namespace": pod.namespace, "name": pod.gang}
    return await _set_for_a_while(run, pod.queue, "front", front)


async def budget_spent(run):
    budget = {"gpuHours": 0.0001, "period": "Day"}
    return await _set_for_a_while(run, run.random.choice(_TEAMS), "budget", budget)


async def maintenance_window(run):
    """It ends by itself, so no event tells Muster that the node is back."""
    name, seconds = run.random.choice(NODES)["metadata"]["name"], run.random.randint(2, 4)
    now = datetime.now(UTC)
    times = (now + timedelta(seconds=each) for each in (1, seconds))
    window = "/".join(each.isoformat(timespec="seconds") for each in times)
    with suppress(ApiError):  # A fault has deleted the node.
        patch = {"metadata": {"annotations": {"muster.dev/maintenance": window}}}
        await run.cluster.patch("Node", name, patch)
        await anyio.sleep(seconds)
        return True
    return False


CHANGES = front_set, budget_spent, maintenance_window
