"""`muster run` as a process of its own, the way a user runs it."""

import os
import sys
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from muster.sandbox.workspace import LOOPBACK, free_ports
from tests.support.waiting import eventually

MUSTER = Path(sys.executable).with_name("muster")
# Every server in a test has a CA of its own, and loading the system's slows each start.
NO_SYSTEM_CAS = {"SSL_CERT_FILE": os.devnull}


class Service:
    def __init__(self, workspace, kubeconfig, *args, env=None, muster=(MUSTER,)):
        listen, probe_listen = (f"{LOOPBACK}:{port}" for port in free_ports(2))
        self.url = f"http://{listen}"
        self.probe_url = f"http://{probe_listen}"
        addresses = ["--listen", listen, "--probe-listen", probe_listen]
        command = [*muster, "run", "--kubeconfig", kubeconfig, *addresses, *args]
        self.program = workspace.start("muster", command, os.environ | NO_SYSTEM_CAS | (env or {}))
        self.pid = self.program.process.pid

    @property
    def log(self):
        return self.program.log

    @property
    def exit_code(self):
        return self.program.process.poll()

    async def get(self, path, *, probe=False):
        """The status and text of an answer from --listen, or from --probe-listen."""
        url = (self.probe_url if probe else self.url) + path
        async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(30)) as response:
            return response.status, await response.text()

    async def metrics(self):
        """Each sample's value, by its name and its labels' values, with spaces between."""
        families = text_string_to_metric_families((await self.get("/metrics", probe=True))[1])
        samples = (each for family in families for each in family.samples)
        return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}

    async def ready(self):
        await eventually(self._is_ready)

    async def exited(self):
        """Wait for the process to end, and return its exit code."""
        await eventually(lambda: self.exit_code is not None)
        return self.exit_code

    async def terminate(self):
        """Send SIGTERM, and return the exit code."""
        self.program.process.terminate()
        return await self.exited()

    def kill(self):
        self.program.kill()

    async def _is_ready(self):
        if self.exit_code is not None:
            pytest.fail(f"muster exited with code {self.exit_code}:\n{self.log}", pytrace=False)
        try:
            status, _ = await self.get("/readyz")
        except aiohttp.ClientConnectionError:
            return False
        return status == 200
