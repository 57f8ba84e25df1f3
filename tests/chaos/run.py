"""One chaos run: the cluster, two replicas, the workload and the checker, and the rests between."""

import json
import socket
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from random import Random

import anyio
from aiohttp import web

from muster.kube.client import ApiError
from muster.sandbox.kubelet import run_kubelet
from muster.sandbox.workspace import LOOPBACK
from tests.chaos import faults
from tests.chaos.changes import CHANGES
from tests.chaos.checker import Checker
from tests.chaos.history import open_history
from tests.chaos.replicas import PATIENCE_SECONDS, Account, ApiServer, ConfigFile, Replica
from tests.chaos.workload import Workload
from tests.support.proxy import answer, open_proxy
from tests.support.service import Service
from tests.support.waiting import eventually, eventually_passes

_STEP_SECONDS = 0.2


class Run:
    """The seed fixes the choices of jobs and of faults, but not how they interleave."""

    def __init__(self, cluster, seed, *, hurried):
        self.cluster = cluster
        self.random = Random(f"faults {seed}")
        self.checker = Checker()
        self.workload = Workload(cluster, self.checker, Random(f"work {seed}"))
        self.server = ApiServer(cluster)
        self.account = Account(cluster)
        self.config = ConfigFile(cluster)
        self.collector = faults.Collector()
        self.history = None
        self.replicas = []
        self.struck, self.changed = Counter(), Counter()
        self.props, self.scenery = [], []  # The jobs and objects that faults have brought.
        self.patience_seconds = PATIENCE_SECONDS
        self._hurried = hurried

    async def leader(self):
        async def find():
            spec = (await self.cluster.get("Lease", "muster") or {}).get("spec", {})
            for replica in self.replicas:
                assert replica.service.exit_code is None, f"muster crashed:\n{replica.service.log}"
                if replica.identity == spec.get("holderIdentity") and await replica.leads():
                    return replica
            return None

        return await eventually(find, within_seconds=PATIENCE_SECONDS)

    async def restart(self, replica):
        """Start it until it stays up, as a kubelet would: it exits if its first call fails."""

        async def is_up():
            if replica.service.exit_code is not None:
                replica.start()
            return '"started"' in replica.service.log

        await eventually(is_up, within_seconds=PATIENCE_SECONDS)

    async def shorten_lease(self, *stopped):
        """Spare a short run some waiting, if the holder is among those that have stopped."""
        lease = await self.cluster.get("Lease", "muster")
        if self._hurried and lease["spec"]["holderIdentity"] in [each.identity for each in stopped]:
            lease["spec"]["leaseDurationSeconds"] = 1
            with suppress(ApiError):  # It has changed hands since.
                await self.cluster.call("PUT", await self.cluster.path("Lease", "muster"), lease)

    async def storm(self, *upheavals, lanes=2, until=lambda: True, within_seconds=PATIENCE_SECONDS):
        """Churn under small faults while the upheavals happen, and then until `until` holds.

        The lanes draw from one deck, so that more of them leave the mix of faults as it is.
        """
        over = anyio.Event()

        async def churn():
            while not over.is_set():
                await self.observe()
                await self.workload.step()
                await anyio.sleep(_STEP_SECONDS)

        async def pester(deck, count):
            while not over.is_set():
                async with turns[fault := next(deck)]:
                    struck = not over.is_set() and await fault(self)
                count[fault.__name__] += struck
                await anyio.sleep(self.random.uniform(0.2, 1))

        turns = defaultdict(anyio.Lock)  # No fault overlaps another of its own kind.
        deck = _deck(faults.SMALL, Random(self.random.random()))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(churn)
            for _ in range(lanes):
                tasks.start_soon(pester, deck, self.struck)
            if lanes:
                tasks.start_soon(pester, _deck(CHANGES, Random(self.random.random())), self.changed)
            for upheaval in upheavals:
                await upheaval(self)
                self.struck[upheaval.__name__] += 1
            await eventually(until, within_seconds=within_seconds)
            over.set()

    async def rest(self):
        """With the faults and the churn stopped, wait for all to settle. Returns what is wrong.

        Room may be reserved for a gang that does not fit, so such gangs are withdrawn. All else
        must be placed, after which nothing is held and two ledgers can be compared exactly.
        """

        async def settled():
            await self.observe()
            for pod in self.checker.hopeless():
                await self.workload.delete(pod.name, pod.namespace)
            assert not self.checker.unsettled()
            assert self.checker.at_rest()

        wrong = self.checker.violations
        if not wrong:
            try:
                await eventually_passes(settled, within_seconds=self.patience_seconds)
            except AssertionError:
                wrong += self.checker.unsettled() or ["placed: the pods never come to rest"]
        if not wrong:
            wrong += await self._compare_ledgers()
        await self._clear_stage()
        return wrong

    async def observe(self):
        begun = [each.requests.pop(0) for each in self.replicas for _ in list(each.requests)]
        self.checker.read(await self.history.take())
        self.checker.read_requests(begun)

    async def _compare_ledgers(self):
        """A third replica, whose writes go nowhere, builds its ledger from nothing."""
        cluster = self.cluster
        async with open_proxy(cluster.plane, cluster.kubeconfig) as proxy:
            proxy.inject(answer(403), when=lambda call: call.method != "GET")
            fresh = Service(cluster.plane.workspace, proxy.kubeconfig, "--no-leader-elect")
            differences = ["ledger: none was served"]

            async def agree():
                services = (await self.leader()).service, fresh
                old, new = [await _ledger(each) for each in services]
                differences[:] = (
                    f"ledger: {key} is {old.get(key)}, but rebuilt it is {new.get(key)}"
                    for key in sorted(old | new)
                    if old.get(key) != new.get(key)
                )
                assert not differences

            try:
                await fresh.ready()
                await eventually_passes(agree, within_seconds=self.patience_seconds)
            except AssertionError:
                pass
            fresh.kill()
        return differences

    async def _clear_stage(self):
        while self.props:
            await self.workload.delete_all(labelSelector=f"job={self.props.pop()}")
        for each in self.scenery:
            kind = f"{each['apiVersion']}/{each['kind']}"
            await self.cluster.delete(kind, each["metadata"]["name"])
        self.scenery.clear()


def _deck(kinds, random):
    while True:
        yield from random.sample(kinds, len(kinds))


async def _ledger(service):
    """Each node's pods, cards and free room, and each queue's use, as the status page has them."""

    async def get(path):
        status, text = await service.get(path)
        assert status == 200
        return json.loads(text)

    ledger = {f"queue {each['name']}": each for each in (await get("/status/overview"))["queues"]}
    for name, *_ in await get("/status/map"):
        ledger[f"node {name}"] = await get(f"/status/node?name={name}")
    return ledger


@asynccontextmanager
async def open_run(cluster, seed, *, hurried=False, planted=None):
    """`planted` names one of `bugs`."""
    run = Run(cluster, seed, hurried=hurried)
    async with AsyncExitStack() as stack:
        cluster.start_controllers(["resourceclaim-controller", "namespace-controller"])
        await run.account.create()
        await run.workload.set_up()
        run.history = await stack.enter_async_context(
            open_history(cluster.plane, cluster.namespace)
        )
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(tasks.cancel_scope.cancel)
        tasks.start_soon(run_kubelet, cluster.credentials)
        env = await stack.enter_async_context(_collecting(run.collector))
        await run.server.ready()
        for _ in range(2):
            opened = open_proxy(cluster.plane, run.account.kubeconfig, run.server.url)
            proxy = await stack.enter_async_context(opened)
            run.replicas.append(Replica(cluster, proxy, run.config, env, planted))
        for replica in run.replicas:
            await replica.service.ready()
        yield run


@asynccontextmanager
async def _collecting(collector):
    server = web.Server(collector.handle, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    listener = socket.create_server((LOOPBACK, 0))
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        endpoint = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": LOOPBACK}
    finally:
        await runner.cleanup()
