"""What the status page and a scrape cost on a large cluster. Needs Chromium.

The real state and routes run in this process. They are fed objects directly, with no API server.
"""

import argparse
import gc
import random
import time
from statistics import median
from types import SimpleNamespace

import aiohttp
import anyio

from muster.runtime import clock
from muster.runtime.loops import MainLoop
from muster.runtime.metrics import Metrics
from muster.runtime.routes import Address, Routes, serving
from muster.runtime.traces.tracer import Tracer
from muster.sandbox.workspace import LOOPBACK, free_ports
from tests.support.browser import open_page
from tests.support.core import Core
from tests.support.manifests import node, pod, queue, slice_of, sliced_node

QUEUES = 100
PATHS = ("/metrics", "/status/all", "/status/all?text=7", "/status/map", "/status/usage")


def crowded(nodes, waiting):
    """A tenth of the nodes are sliced. Each waiting pod is a gang of its own, the dearest case."""
    choose, core = random.Random(1), Core()
    core.now = clock.now()
    core.add(*(queue(f"team-{n}", guarantee=300, limit=320) for n in range(QUEUES)))
    for n in range(nodes):
        name, sliced = f"gpu-{n:05}", n % 10 == 0
        core.add(sliced_node(name, 8, gb=80) if sliced else node(name), run=False)
        for card in range(choose.randint(2, 4)):
            keys = {"muster.dev/queue": f"team-{choose.randrange(QUEUES)}"}
            keys |= {"muster.dev/gpu": str(card)} if sliced else {}
            requests = slice_of(40) if sliced else {"nvidia.com/gpu": 2}
            tenant = pod(f"run-{n}-{card}", requests=requests, annotations=keys, nodeName=name)
            core.add(tenant, run=False)
    for n in range(waiting):
        keys = {"muster.dev/queue": f"team-{n % QUEUES}"}
        core.add(pod(f"wait-{n}", 400, annotations=keys), run=False)
    core.state.settle(core.now)
    return core.state


async def cost(url):
    """The CPU time of a request, the longest that it held the event loop, and its size."""
    longest = 0.0

    async def spin():
        nonlocal longest
        while True:
            before = time.thread_time()
            await anyio.lowlevel.checkpoint()
            longest = max(longest, time.thread_time() - before)

    began = time.thread_time()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(spin)
        async with aiohttp.request("GET", url, raise_for_status=True) as response:
            size = len(await response.read())
        tasks.cancel_scope.cancel()
    return time.thread_time() - began, longest, size


def show(title, runs):
    spent, longest, size = zip(*runs, strict=True)
    figures = f"{1e3 * median(spent):5.0f} ms of CPU, longest turn {1e3 * max(longest):4.1f} ms"
    print(f"{title:26}{figures}, {size[0] / 1e3:4.0f} kB", flush=True)


async def measure(state, screenshot):
    address = Address(LOOPBACK, free_ports(1)[0])
    url = f"http://{LOOPBACK}:{address.port}"
    informers = SimpleNamespace(silences=dict, stale_seconds=float)
    routes = Routes(state, MainLoop(), None, Metrics(state), Tracer(), informers)
    async with serving(address, routes.everything()):
        show("first count", [await cost(f"{url}/status/overview")])
        for path in PATHS:
            show(path, [await cost(url + path) for _ in range(5)])
        recounts = []
        for _ in range(3):
            routes._overview._good_until = 0
            recounts.append(await cost(f"{url}/status/overview"))
        show("later counts", recounts)
        async with open_page() as page:
            began = time.monotonic()
            await page.goto(url)
            await page.wait_for_selector("#waiting li")
            print(f"page shown after {time.monotonic() - began:.1f} s")
            redraw = """() => {
                document.body.style.width = `${document.body.offsetWidth - 4}px`;
                const began = performance.now();
                dispatchEvent(new Event("resize"));
                return performance.now() - began;
            }"""
            print(
                f"map redrawn in {median([await page.evaluate(redraw) for _ in range(5)]):.0f} ms"
            )
            if screenshot:
                await page.screenshot(path=screenshot, full_page=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--waiting", type=int, default=50_000)
    parser.add_argument("--screenshot")
    options = parser.parse_args()
    gc.set_threshold(50_000, 20, 20)  # As the service does.
    state = crowded(options.nodes, options.waiting)
    anyio.run(measure, state, options.screenshot, backend_options={"use_uvloop": True})
