"""Serves the status page: its files, which any replica has, and its data, which the leader has."""

from collections.abc import Callable
from http import HTTPStatus
from importlib.resources import files
from pathlib import PurePath
from typing import TypeVar

import msgspec
from aiohttp import web

from muster.model.errors import quoted
from muster.runtime import clock
from muster.runtime.answers import Handler, json_answer
from muster.runtime.pace import Pace
from muster.runtime.status import evictions, gangs, lists, usage, views
from muster.runtime.status.lists import Wanted
from muster.runtime.status.overview import Overview, OverviewCache
from muster.runtime.status.views import View
from muster.runtime.traces.tracer import Tracer
from muster.state.state import State

T = TypeVar("T")

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# With Trusted Types required and no policy allowed, the browser turns no string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Page:
    def __init__(
        self,
        state: State,
        overview: OverviewCache,
        tracer: Tracer,
        evicted: Callable[[], evictions.Recent],
        notices: Callable[[], View],
    ) -> None:
        self._evicted = evicted
        self._notices = notices
        self._state = state
        self._cache = overview
        self._tracer = tracer

    def files(self) -> dict[str, Handler]:
        return {
            "/" if each.name == "index.html" else f"/assets/{each.name}": _file(
                each.read_bytes(), kind
            )
            for each in files(__package__).joinpath("assets").iterdir()
            if (kind := _TYPES.get(PurePath(each.name).suffix))
        }

    def data(self) -> dict[str, Handler]:
        """Names come as parameters, since a gang's may hold anything that a path cannot."""
        return {
            "/status/all": self._all,
            "/status/usage": self._usage,
            "/status/overview": self._overview,
            "/status/waiting": self._waiting,
            "/status/map": self._map,
            "/status/node": self._node,
            "/status/gang": self._gang,
            "/status/cycles": self._cycles,
        }

    async def _all(self, request: web.Request) -> web.Response:
        """Every panel from one overview, so that their counts agree."""
        wanted, overview, state = _query(request, Wanted), await self._recent(), self._state.views
        has_map = wanted.map_at == overview.nodes_changed_at
        answer = {
            "overview": await views.overview(overview),
            "waiting": await lists.waiting(overview, state, wanted),
            "running": await lists.running(overview, state, wanted),
            "evictions": await evictions.evictions(self._evicted(), state, wanted, clock.now()),
            "mapAt": overview.nodes_changed_at,
            "map": None if has_map else await _map(overview),
            "node": self._describe_node(wanted.node) if wanted.node else None,
            "gang": await self._describe_gang(overview, wanted.gang) if wanted.gang else None,
        }
        return json_answer(answer | self._notices())

    async def _usage(self, request: web.Request) -> web.Response:
        chart = _query(request, usage.Chart)
        return json_answer(await usage.usage(self._state.views, chart, clock.now()))

    async def _overview(self, request: web.Request) -> web.Response:
        return json_answer(await views.overview(await self._recent()) | self._notices())

    async def _waiting(self, request: web.Request) -> web.Response:
        wanted = _query(request, Wanted)
        return json_answer(await lists.waiting(await self._recent(), self._state.views, wanted))

    async def _map(self, request: web.Request) -> web.Response:
        return json_answer(await _map(await self._recent()))

    async def _node(self, request: web.Request) -> web.Response:
        node = self._describe_node(request.query.get("name", ""))
        return json_answer(node, HTTPStatus.NOT_FOUND if "message" in node else HTTPStatus.OK)

    async def _gang(self, request: web.Request) -> web.Response:
        name = request.query.get("name", "")
        return json_answer(await self._describe_gang(await self._recent(), name))

    async def _cycles(self, request: web.Request) -> web.Response:
        return json_answer(gangs.cycles(self._tracer, request.query.get("name", "")))

    async def _recent(self) -> Overview:
        return await self._cache.recent(for_page=True)

    def _describe_node(self, name: str) -> View:
        if row := self._state.views.row(name):
            return views.node(self._state.views, row)
        return {"name": name, "message": f"There is no node {quoted(name)}."}

    async def _describe_gang(self, overview: Overview, gang_id: str) -> View:
        gang = await gangs.gang(overview, self._state.views, gang_id)
        evicted = evictions.of_gang(self._evicted(), gang_id, clock.now())
        return gang | {"cycles": gangs.cycles(self._tracer, gang_id), "evictions": evicted}


def _query(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query), kind, strict=False)
    except msgspec.ValidationError as error:
        text = msgspec.json.encode({"message": str(error)}).decode()
        raise web.HTTPBadRequest(text=text, content_type="application/json") from None


async def _map(overview: Overview) -> msgspec.Raw:
    parts = [msgspec.json.encode(batch)[1:-1] async for batch in Pace().batches(overview.nodes)]
    return msgspec.Raw(b"[%b]" % b",".join(parts))


def _file(body: bytes, kind: str) -> Handler:
    async def answer(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    return answer
