"""What the scheduler has done to the pods of a cluster, as their owner sees it."""

from tests.support.waiting import eventually_passes


async def placements(cluster):
    """The node of each bound pod."""
    specs = {pod["metadata"]["name"]: pod["spec"] for pod in await cluster.list("Pod")}
    return {name: spec["nodeName"] for name, spec in specs.items() if "nodeName" in spec}


async def bound(cluster, *names):
    """Wait until these pods are bound, and return their nodes."""

    async def nodes():
        found = await placements(cluster)
        assert set(names) <= found.keys()
        return [found[name] for name in names]

    return await eventually_passes(nodes)


async def waiting(cluster, name, reason, saying=""):
    """Wait until a pod says that it waits for this reason, and return its whole message."""

    async def message():
        pod = await cluster.get("Pod", name)
        conditions = {each["type"]: each for each in pod["status"].get("conditions", [])}
        condition = conditions.get("PodScheduled", {})
        assert (condition.get("status"), condition.get("reason")) == ("False", reason), condition
        assert saying in condition["message"]
        return condition["message"]

    return await eventually_passes(message)


async def events(cluster, name, reason):
    """Wait for Events with this reason about an object, and return them."""

    async def found():
        selector = f"involvedObject.name={name},reason={reason}"
        listed = await cluster.list("Event", fieldSelector=selector)
        assert listed, f"{name} has no {reason} Event"
        return listed

    return await eventually_passes(found)
