"""The API server's history of all that the checker reads. It has no Muster code."""

import json
import ssl
from contextlib import asynccontextmanager

import aiohttp
import anyio

_COLLECTIONS = {
    "Namespace": "/api/v1/namespaces",
    "Pod": "/api/v1/pods",
    "Node": "/api/v1/nodes",
    "ResourceSlice": "/apis/resource.k8s.io/v1/resourceslices",
    "ResourceClaim": "/apis/resource.k8s.io/v1/resourceclaims",
    "Queue": "/apis/muster.dev/v1/queues",
    "Lease": "/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases",
}
_MARKER = "marker"


def version(manifest):
    """All kinds are in one etcd, so their versions are in one order."""
    return int(manifest["metadata"]["resourceVersion"])


class History:
    def __init__(self, session, namespace):
        self._session = session
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._paths = {kind: at.format(namespace=namespace) for kind, at in _COLLECTIONS.items()}
        self._claims = f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"
        self._reached = dict.fromkeys(_COLLECTIONS, 0)
        self._events = []
        self._marks = 0

    async def take(self):
        """Each change since the last call, up to this moment and in order, as (type, object)."""
        self._marks += 1
        patch = {"metadata": {"labels": {_MARKER: str(self._marks)}}}
        headers = {"Content-Type": "application/merge-patch+json"}
        now = version(await self._call("PATCH", f"{self._pods}/{_MARKER}", patch, headers))
        claim = await self._call("PATCH", f"{self._claims}/{_MARKER}", patch, headers)
        due = {"Pod": now, "ResourceClaim": version(claim)}  # A list would not show deletions.
        for kind in self._paths.keys() - due.keys():
            items = (await self._call("GET", self._paths[kind]))["items"]
            due[kind] = max(map(version, items), default=0)
        with anyio.fail_after(120):
            while any(self._reached[kind] < due[kind] for kind in due):  # noqa: ASYNC110
                await anyio.sleep(0.02)
        events = sorted(self._events, key=lambda event: version(event[1]))
        self._events = [event for event in events if version(event[1]) > now]
        return events[: len(events) - len(self._events)]

    async def start(self, tasks):
        spec = {"schedulerName": "nobody", "containers": [{"name": "main", "image": "main"}]}
        await self._call("POST", self._pods, {"metadata": {"name": _MARKER}, "spec": spec})
        await self._call("POST", self._claims, {"metadata": {"name": _MARKER}, "spec": {}})
        for kind, path in self._paths.items():
            listed = await self._call("GET", path)
            self._events += (("ADDED", {"kind": kind, **each}) for each in listed["items"])
            self._reached[kind] = version(listed)
            tasks.start_soon(self._follow, kind, path)

    async def _follow(self, kind, path):
        while True:
            params = {
                "watch": "true",
                "allowWatchBookmarks": "true",
                "resourceVersion": self._reached[kind],
            }
            async with self._session.get(path, params=params) as answer:
                async for line in answer.content:
                    event = json.loads(line)
                    assert event["type"] != "ERROR", f"the history has a gap: {event}"
                    self._reached[kind] = version(event["object"])
                    if event["type"] != "BOOKMARK":
                        self._events.append((event["type"], event["object"]))

    async def _call(self, method, path, body=None, headers=None):
        async with self._session.request(method, path, json=body, headers=headers) as answer:
            return await answer.json()


@asynccontextmanager
async def open_history(plane, namespace):
    tls = ssl.create_default_context(cafile=plane.certificate)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    session = aiohttp.ClientSession(
        plane.server,
        connector=aiohttp.TCPConnector(ssl=tls),
        headers={"Authorization": f"Bearer {plane.token}"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    )
    async with session, anyio.create_task_group() as tasks:
        history = History(session, namespace)
        await history.start(tasks)
        yield history
        tasks.cancel_scope.cancel()
