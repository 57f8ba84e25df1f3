"""Serves the status page: its files, which any replica has, and its data, which the leader has."""

from collections.abc import Callable
from http import HTTPStatus
from importlib.resources import files
from pathlib import PurePath

import msgspec
from aiohttp import web

from muster.model.errors import quoted
from muster.runtime.answers import Handler, complaint, json_answer
from muster.runtime.pace import Pace
from muster.runtime.status import views
from muster.runtime.status.overview import OverviewCache
from muster.runtime.traces.tracer import Tracer
from muster.state.state import State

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
        config_refusal: Callable[[], str],
    ) -> None:
        self._config_refusal = config_refusal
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
            "/status/overview": self._overview,
            "/status/waiting": self._waiting,
            "/status/map": self._map,
            "/status/node": self._node,
            "/status/gang": self._gang,
            "/status/cycles": self._cycles,
        }

    async def _overview(self, request: web.Request) -> web.Response:
        shown = await views.overview(await self._cache.recent())
        return json_answer(shown | {"configRefusal": self._config_refusal()})

    async def _waiting(self, request: web.Request) -> web.Response:
        try:
            wanted = msgspec.convert(dict(request.query), views.Wanted, strict=False)
        except msgspec.ValidationError as error:
            return complaint(str(error), HTTPStatus.BAD_REQUEST)
        return json_answer(
            await views.waiting(await self._cache.recent(), self._state.views, wanted)
        )

    async def _map(self, request: web.Request) -> web.Response:
        nodes = (await self._cache.recent()).nodes
        parts = [msgspec.json.encode(batch)[1:-1] async for batch in Pace().batches(nodes)]
        return json_answer(msgspec.Raw(b"[%b]" % b",".join(parts)))

    async def _node(self, request: web.Request) -> web.Response:
        name = request.query.get("name", "")
        if row := self._state.views.row(name):
            return json_answer(views.node(self._state.views, row))
        return complaint(f"There is no node {quoted(name)}.", HTTPStatus.NOT_FOUND)

    async def _gang(self, request: web.Request) -> web.Response:
        return json_answer(views.gang(self._state.views, request.query.get("name", "")))

    async def _cycles(self, request: web.Request) -> web.Response:
        records = self._tracer.recent(request.query.get("name", ""))
        return json_answer([views.cycle(each) for each in reversed(records)])


def _file(body: bytes, kind: str) -> Handler:
    async def answer(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    return answer
