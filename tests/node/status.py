"""What the Node object says of the agent."""

import json

from tests.node.machine import NODE
from tests.support.waiting import eventually


async def inventory(cluster):
    node = await cluster.get("Node", NODE)
    assert node
    assert "muster.dev/gpu-inventory" in node["metadata"]["annotations"]
    return json.loads(node["metadata"]["annotations"]["muster.dev/gpu-inventory"])["cards"]


async def stop_agent(cluster, machine):
    async def offers_nothing():
        node = await cluster.get("Node", NODE)
        allocatable = node["status"]["allocatable"] if node else {}
        return all(count == "0" for name, count in allocatable.items() if "gpu" in name)

    machine.stop_agent()
    await eventually(offers_nothing)
