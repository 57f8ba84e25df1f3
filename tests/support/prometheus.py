"""A real Prometheus on loopback, and exporters that stand in for others or for the past."""

import math
from contextlib import asynccontextmanager

import aiohttp
import anyio
import pytest
import yaml
from aiohttp import web

from muster.runtime.routes import Address, serving
from muster.sandbox.binaries import BinariesUnavailableError, find_binary
from muster.sandbox.workspace import LOOPBACK, free_ports
from tests.support.waiting import eventually


class Prometheus:
    def __init__(self, url):
        self._url = url

    async def ask(self, path, **params):
        async with aiohttp.request("GET", f"{self._url}/api/v1/{path}", params=params) as response:
            answer = await response.json()
        if answer["status"] != "success":
            pytest.fail(f"{params}: {answer['error']}")
        return answer["data"]

    async def query(self, query):
        """Each series' labels and value."""
        found = (await self.ask("query", query=query))["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    async def rules(self):
        return {group["name"]: group["rules"] for group in (await self.ask("rules"))["groups"]}

    async def fires_at(self, rule, start, end, step):
        """When a rule first fires if it is evaluated at each step, or None."""
        found = await self.ask("query_range", query=rule["query"], start=start, end=end, step=step)
        first = math.inf
        for series in found["result"]:
            times = {time for time, _ in series["values"]}
            pending = range(0, int(rule["duration"]) + 1, step)
            first = min([first, *(t for t in times if all(t - ago in times for ago in pending))])
        return first if first < math.inf else None

    async def is_ready(self):
        try:
            async with aiohttp.request("GET", f"{self._url}/-/ready") as response:
                return response.status == 200
        except aiohttp.ClientConnectionError:
            return False


async def start_prometheus(cluster, targets, groups):
    """`targets` has the labels to attach, by URL. With none, a target's own are kept."""
    try:
        binary = await anyio.to_thread.run_sync(find_binary, "prometheus")
    except BinariesUnavailableError as error:
        pytest.skip(str(error))
    folder = cluster.plane.workspace.directory / f"prometheus-{cluster.namespace}"
    folder.mkdir()
    scrapes = [
        {
            "job_name": f"target-{number}",
            "honor_labels": not labels,
            "static_configs": [{"targets": [url.removeprefix("http://")], "labels": labels}],
        }
        for number, (url, labels) in enumerate(targets.items())
    ]
    timing = dict.fromkeys(("scrape_interval", "scrape_timeout", "evaluation_interval"), "2s")
    config = {"global": timing, "scrape_configs": scrapes, "rule_files": ["rules.yaml"]}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    address = f"{LOOPBACK}:{free_ports(1)[0]}"
    flags = {
        "config.file": folder / "config.yaml",
        "web.listen-address": address,
        "storage.tsdb.path": folder / "data",
        "storage.tsdb.min-block-duration": "1d",  # It then takes samples up to 12 hours old.
    }
    command = [binary, *(f"--{name}={value}" for name, value in flags.items())]
    cluster.programs.append(program := cluster.plane.workspace.start("prometheus", command))
    prometheus = Prometheus(f"http://{address}")

    async def has_started():
        if program.process.poll() is not None:
            pytest.fail(program.log)
        return await prometheus.is_ready()

    await eventually(has_started)
    return prometheus


def sample(name, labels, value, seconds=None):
    pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
    return f"{name}{{{pairs}}} {value} {'' if seconds is None else seconds * 1000}".rstrip() + "\n"


@asynccontextmanager
async def exporter(text):
    """Serves what `text` returns as /metrics. Yields its URL."""

    async def metrics(request):
        return web.Response(text=text())

    address = Address(LOOPBACK, free_ports(1)[0])
    async with serving(address, [web.get("/metrics", metrics)]):
        yield f"http://{LOOPBACK}:{address.port}"
