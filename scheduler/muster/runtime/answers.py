"""The forms of the service's HTTP answers."""

from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

Handler = Callable[[web.Request], Coroutine[Any, Any, web.Response]]

_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def json_answer(value: object, status: int = HTTPStatus.OK) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json", headers=_HEADERS)


def complaint(message: str, status: HTTPStatus) -> web.Response:
    return json_answer({"message": message}, status)
