"""A loopback proxy in front of the API server, which spoils the calls that a test tells it to.

A fault is an async function that takes a `Call` and answers it, or fails to.
"""

import math
import socket
import ssl
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import anyio
import yaml
from aiohttp import web

from muster.sandbox.workspace import LOOPBACK

_PASSED_ON = ("Accept", "Authorization", "Content-Type", "Retry-After", "User-Agent")


class Call:
    """One request, as the proxy received it."""

    def __init__(self, request, body, upstream):
        self.method, self.path, self.query = request.method, request.path, request.query
        self.body = body
        self.received_at = anyio.current_time()
        self.is_watch = "watch" in request.query
        self.silenced = False
        self.request = request
        self._upstream = upstream

    def send(self, token=None):
        """Pass the request on to the API server, with its own token or another."""
        headers = _passed_on(self.request.headers)
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        return self._upstream.request(
            self.method, self.request.rel_url, data=self.body, headers=headers
        )

    async def begin_answer(self, like):
        response = web.StreamResponse(status=like.status, headers=_passed_on(like.headers))
        await response.prepare(self.request)
        return response

    def hang_up(self):
        if self.request.transport:
            self.request.transport.close()


async def relay(call):
    """No fault at all."""
    async with call.send() as answer:
        response = await call.begin_answer(answer)
        async for chunk in answer.content.iter_any():
            if not call.silenced:
                await response.write(chunk)
    if call.silenced:
        await anyio.sleep_forever()
    return response


def answer(status, text="", headers=None):
    """Answer in the API server's place."""

    async def fault(call):
        return web.Response(status=status, text=text, headers=headers)

    return fault


async def hang(call):
    await anyio.sleep_forever()


async def lose_answer(call):
    """The request takes effect, but the client never learns that it did."""
    async with call.send():
        call.hang_up()
    return web.Response()


async def cut_mid_line(call):
    """Send half of the answer's first line, then hang up."""
    async with call.send() as answer:
        response = await call.begin_answer(answer)
        line = await answer.content.readline()
        await response.write(line[: len(line) // 2])
    call.hang_up()
    return response


@dataclass(eq=False)
class Rule:
    fault: Callable
    when: Callable
    times: float
    hits: int = 0

    def lift(self):
        self.times = 0


class Proxy:
    """Clients that use `kubeconfig` go through it. `calls` is every request so far."""

    def __init__(self, kubeconfig, upstream):
        self.kubeconfig = kubeconfig
        self.calls = []
        self._upstream = upstream
        self._rules = []
        self._open = set()

    def inject(self, fault, *, when=lambda call: True, times=math.inf):
        """Apply a fault to the next calls that match. The earliest rule that matches wins."""
        self._rules.append(Rule(fault, when, times))
        return self._rules[-1]

    def remove(self, rule):
        self._rules.remove(rule)

    def hang_up(self, when=lambda call: True):
        """Drop the calls that are open now."""
        for call in filter(when, self._open):
            call.hang_up()

    def silence(self, when=lambda call: True):
        """Leave the calls that are open now connected, and never send them another byte."""
        calls = list(filter(when, self._open))
        for call in calls:
            call.silenced = True
        return calls

    async def handle(self, request):
        call = Call(request, await request.read(), self._upstream)
        self.calls.append(call)
        self._open.add(call)
        try:
            return await self._fault_for(call)(call)
        except (aiohttp.ClientError, ConnectionError):  # One of the two ends has gone.
            call.hang_up()
            return web.Response()
        finally:
            self._open.discard(call)

    def _fault_for(self, call):
        for rule in self._rules:
            if rule.hits < rule.times and rule.when(call):
                rule.hits += 1
                return rule.fault
        return relay


@asynccontextmanager
async def open_proxy(plane, kubeconfig, server=None):
    """A proxy whose own kubeconfig has the same user and namespace as the given one."""
    tls = ssl.create_default_context(cafile=plane.certificate)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    connector = aiohttp.TCPConnector(ssl=tls, limit=0)
    no_deadline = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(
        server or plane.server, connector=connector, timeout=no_deadline
    ) as upstream:
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        proxy = Proxy(_redirect(kubeconfig, port), upstream)
        runner = web.ServerRunner(
            web.Server(proxy.handle, handler_cancellation=True), shutdown_timeout=0.1
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield proxy
        finally:
            proxy.hang_up()
            await runner.cleanup()


def _redirect(kubeconfig, port):
    config = yaml.safe_load(kubeconfig.read_text())
    config["clusters"][0]["cluster"] = {"server": f"http://{LOOPBACK}:{port}"}
    path = kubeconfig.with_name(f"proxy-{port}.kubeconfig")
    path.write_text(yaml.safe_dump(config))
    return path


def _passed_on(headers):
    return {name: headers[name] for name in _PASSED_ON if name in headers}
