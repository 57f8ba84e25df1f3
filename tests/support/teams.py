"""What a test with several teams needs on a real API server."""

from muster.sandbox.definitions import queue_definition


async def serve_queues(cluster):
    definition = queue_definition()
    if not await cluster.get(definition["kind"], definition["metadata"]["name"]):
        await cluster.create(definition)
    await cluster.path("muster.dev/v1/Queue")


async def add_namespace(cluster, suffix):
    """Returns the new namespace's name, which no other test has used."""
    name = f"{cluster.namespace}-{suffix}"
    await cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
    return name
