"""What the service answers over HTTP. Every route only reads."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from muster.model.errors import InputError
from muster.runtime.election import Election
from muster.runtime.metrics import Metrics
from muster.runtime.traces.tracer import Tracer
from muster.state.state import State

Handler = Callable[[web.Request], Awaitable[web.Response]]

_KOORDINATOR = "/apis/v1/plugins/Coscheduling"


class Address(NamedTuple):
    host: str
    port: int


class Routes:
    def __init__(self, state: State, election: Election, metrics: Metrics, tracer: Tracer) -> None:
        self._state = state
        self._election = election
        self._metrics = metrics
        self._tracer = tracer

    def probes(self) -> list[web.RouteDef]:
        """These name no pod, so they may be served beyond loopback."""
        return [
            web.get("/healthz", self._healthz),
            web.get("/readyz", self._readyz),
            web.get("/metrics", self._export_metrics),
        ]

    def everything(self) -> list[web.RouteDef]:
        data = {
            "/traces/{namespace}/{name}": self._traces,
            f"{_KOORDINATOR}/gang/{{namespace}}/{{name}}": self._gang,
            f"{_KOORDINATOR}/gangs": self._gangs,
        }
        return [*self.probes(), *(web.get(path, self._led(each)) for path, each in data.items())]

    def _led(self, handler: Handler) -> Handler:
        async def answer(request: web.Request) -> web.Response:
            if self._state.leading:
                return await handler(request)
            leader = self._election.leader or "not elected yet"
            message = f"the instance is not leader; the leader is {leader}"
            return _json({"message": message}, HTTPStatus.SERVICE_UNAVAILABLE)

        return answer

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        if self._election.ready:
            return web.Response(text="ok\n")
        return web.Response(text="starting\n", status=HTTPStatus.SERVICE_UNAVAILABLE)

    async def _export_metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _traces(self, request: web.Request) -> web.Response:
        return _json(self._tracer.recent(_gang_id(request)))

    async def _gang(self, request: web.Request) -> web.Response:
        if summary := self._state.summary(_gang_id(request)):
            return _json(summary)
        return _json({"message": f"cannot find gang {_gang_id(request)}"}, HTTPStatus.NOT_FOUND)

    async def _gangs(self, request: web.Request) -> web.Response:
        return _json(self._state.summaries())


@asynccontextmanager
async def serving(address: Address, routes: list[web.RouteDef]) -> AsyncIterator[None]:
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address).start()
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on {address.host}:{address.port}: {error}") from error
        yield
    finally:
        await runner.cleanup()


def _gang_id(request: web.Request) -> str:
    return f"{request.match_info['namespace']}/{request.match_info['name']}"


def _json(value: object, status: int = HTTPStatus.OK) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")
