"""What the service answers over HTTP. Every route only reads.

The servers run off the main loop, so the probes always answer. Data routes are passed to it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple

import anyio
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from muster.model.errors import InputError
from muster.runtime.answers import Handler, complaint, json_answer
from muster.runtime.election import Election
from muster.runtime.informers import Informers
from muster.runtime.loops import MainLoop
from muster.runtime.metrics import Metrics
from muster.runtime.status.evictions import Recent
from muster.runtime.status.overview import Overview, OverviewCache
from muster.runtime.status.page import Page
from muster.runtime.traces.tracer import Tracer
from muster.state.state import State

_KOORDINATOR = "/apis/v1/plugins/Coscheduling"
_COUNT_SECONDS = 2.0  # After this long, a scrape gets the previous count of the cluster.


class Address(NamedTuple):
    host: str
    port: int


class Routes:
    def __init__(
        self,
        state: State,
        main: MainLoop,
        election: Election,
        metrics: Metrics,
        tracer: Tracer,
        informers: Informers,
        config_refusal: Callable[[], str] = str,
        evicted: Callable[[], Recent] = list,
    ) -> None:
        self._evicted = evicted
        self._config_refusal = config_refusal
        self._state = state
        self._main = main
        self._election = election
        self._metrics = metrics
        self._tracer = tracer
        self._informers = informers
        self._overview = OverviewCache(state)
        self._counting: asyncio.Task[None] | None = None
        self._last_count: Overview | None = None

    def probes(self) -> list[web.RouteDef]:
        """The routes that name no pod, and so may be served beyond loopback."""
        return [
            web.get("/healthz", self._healthz),
            web.get("/readyz", self._readyz),
            web.get("/metrics", self._export_metrics),
        ]

    def everything(self) -> list[web.RouteDef]:
        page = Page(self._state, self._overview, self._tracer, self._evicted, self._notices)
        data = page.data() | {
            "/traces/{namespace}/{name}": self._traces,
            f"{_KOORDINATOR}/gang/{{namespace}}/{{name}}": self._gang,
            f"{_KOORDINATOR}/gangs": self._gangs,
        }
        handlers = page.files() | {path: self._on_leader(each) for path, each in data.items()}
        return [*self.probes(), *(web.get(path, each) for path, each in handlers.items())]

    def _on_leader(self, handler: Handler) -> Handler:
        async def answer(request: web.Request) -> web.Response:
            if self._state.leading:
                return await self._main.call(handler, request)
            leader = self._election.leader or "not elected yet"
            message = f"the instance is not leader; the leader is {leader}"
            body = {"message": message, "leader": self._election.leader}
            return json_answer(body | self._notices(), HTTPStatus.SERVICE_UNAVAILABLE)

        return answer

    def _notices(self) -> dict[str, object]:
        """What any replica says of itself, beside its data."""
        return {
            "staleSeconds": self._informers.stale_seconds(),
            "configRefusal": self._config_refusal(),
        }

    async def _healthz(self, request: web.Request) -> web.Response:
        if self._main.stuck:
            text = "the main loop is stuck\n"
            return web.Response(text=text, status=HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        if self._election.ready:
            return web.Response(text="ok\n")
        return web.Response(text="starting\n", status=HTTPStatus.SERVICE_UNAVAILABLE)

    async def _export_metrics(self, request: web.Request) -> web.Response:
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
        with anyio.move_on_after(_COUNT_SECONDS):
            await asyncio.shield(self._counting)
        body = self._metrics.exposition(self._last_count, self._informers.silences())
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _count(self) -> None:
        self._last_count = await self._main.call(self._overview.recent)

    async def _traces(self, request: web.Request) -> web.Response:
        return json_answer(self._tracer.recent(_gang_id(request)))

    async def _gang(self, request: web.Request) -> web.Response:
        if summary := self._state.views.summary(_gang_id(request)):
            return json_answer(summary)
        return complaint(f"cannot find gang {_gang_id(request)}", HTTPStatus.NOT_FOUND)

    async def _gangs(self, request: web.Request) -> web.Response:
        return json_answer(self._state.views.summaries())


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
