"""When each pod's binding is first seen by a watch."""

import asyncio
import time
from contextlib import asynccontextmanager

import anyio
import msgspec

from muster.kube.client import Client
from muster.kube.credentials import load_credentials
from muster.kube.watch import Updated, Watch
from tests.bench.backlog import CREATORS, PODS_PATH

_STALL_SECONDS = 120
_POLL_SECONDS = 0.05


class RaceError(Exception):
    """The contender did not do the job, so there is nothing to report."""


class _Named(msgspec.Struct, rename="camel", gc=False):
    name: str = ""
    node_name: str = ""


class _Pod(msgspec.Struct, gc=False):
    metadata: _Named
    spec: _Named


class Bindings:
    def __init__(self):
        self.nodes, self.seen_at = {}, {}  # By the pod's name, in the order seen.
        self.first_at = self.last_at = None
        self._decode = msgspec.json.Decoder(_Pod).decode

    async def observe(self, changes):
        now = time.monotonic()
        for pod in (self._decode(change.raw) for change in changes if isinstance(change, Updated)):
            if (name := pod.metadata.name) not in self.nodes:
                self.nodes[name], self.seen_at[name] = pod.spec.node_name, now
                self.first_at, self.last_at = self.first_at or now, now

    async def until(self, count, program):
        began_at = time.monotonic()
        while len(self.nodes) < count:
            stalled = time.monotonic() - max(self.last_at or 0, began_at) > _STALL_SECONDS
            if stalled or program.process.poll() is not None:
                log = "\n".join(program.log.splitlines()[-20:])
                raise RaceError(f"{program.name} stopped after {len(self.nodes)} pods:\n{log}")
            await anyio.sleep(_POLL_SECONDS)


@asynccontextmanager
async def watch_bindings(client, path=PODS_PATH):
    bindings = Bindings()
    watch = Watch(client, f"{path}?fieldSelector=spec.nodeName!%3D", bindings.observe)
    watching = asyncio.create_task(watch.run())
    try:
        await watch.synced.wait()
        yield bindings
    finally:
        watching.cancel()


@asynccontextmanager
async def administrator(plane):
    async with Client(await load_credentials(plane.kubeconfig), connections=CREATORS + 2) as client:
        yield client
