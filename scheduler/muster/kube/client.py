"""HTTP calls to the API server, in raw bytes, each with a deadline.

Every failure is a `KubeError`. Only a 401 is retried, once, with a reloaded token: whether
anything else is safe to repeat is for the caller to say.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache
from http import HTTPStatus
from typing import Self

import aiohttp
import anyio
import msgspec
from aiohttp.abc import AbstractStreamWriter

from muster.kube.credentials import Credentials
from muster.kube.library import RESTClientObject

JSON = "application/json"
APPLY_PATCH = "application/apply-patch+yaml"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

Params = Mapping[str, str | int]

_TRANSPORT_ERRORS = (aiohttp.ClientError, OSError)
_TRANSIENT = (HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_LONGEST_MESSAGE = 200
_encode = msgspec.json.Encoder().encode


class KubeError(Exception):
    """A call to the API server did not succeed."""

    status: int | None = None  # None if no answer came.
    retry_after_seconds: float | None = None

    @property
    def lasting(self) -> bool:
        """Whether the same request would be refused again."""
        return False


class UnreachableError(KubeError):
    """No whole answer came. A write may or may not have happened."""


class ApiError(KubeError):
    """The server answered with a failure."""

    status: int

    def __init__(
        self, status: int, reason: str, message: str, retry_after_seconds: float | None = None
    ) -> None:
        super().__init__(f"{status} {reason}: {message}" if message else f"{status} {reason}")
        self.status = status
        self.reason = reason
        self.message = message
        self.retry_after_seconds = retry_after_seconds

    @property
    def lasting(self) -> bool:
        return self.status < HTTPStatus.INTERNAL_SERVER_ERROR and self.status not in _TRANSIENT


class _FencedError(Exception):
    """Reaches the caller as the cause of a transport error."""


class _FencedBody(aiohttp.BytesPayload):
    """Checks the Lease as it is sent: after any wait for a token or a connection, on each retry."""

    may_write: Callable[[], bool]

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        if not self.may_write():
            raise _FencedError
        await writer.write(self._value)


class Client:
    """A pool of connections. Calls beyond its size wait their turn, within their deadline."""

    def __init__(self, credentials: Credentials, *, connections: int) -> None:
        self._credentials = credentials
        self._connections = connections
        self._may_write: Callable[[], bool] | None = None

    def fence(self, may_write: Callable[[], bool]) -> None:
        """From now on a call with a body fails, with nothing sent, unless `may_write` holds."""
        self._may_write = may_write

    def may_write(self) -> bool:
        return self._may_write is None or self._may_write()

    async def __aenter__(self) -> Self:
        rest = RESTClientObject(self._credentials.configuration, maxsize=self._connections)
        self._session: aiohttp.ClientSession = rest.pool_manager
        # The user agent also names us in managedFields and in audit logs.
        self._session.headers.update({"Accept": JSON, "User-Agent": "muster"})
        return self

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = JSON,
        params: Params | None = None,
        timeout_seconds: float = 30,
    ) -> bytes:
        """Make one call and return the body of a successful answer."""
        data: bytes | _FencedBody | None = None if body is None else _encode(body)
        if isinstance(data, bytes) and self._may_write:
            data = _FencedBody(data, content_type=content_type)
            data.may_write = self._may_write
        limits = _whole_call(timeout_seconds)
        try:
            response = await self._open(method, path, params, limits, data, content_type)
            return await response.read()
        except _TRANSPORT_ERRORS as error:
            raise self._unreachable(error) from error

    @asynccontextmanager
    async def stream(
        self, path: str, *, params: Params, silence_seconds: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """GET a long answer in chunks as they arrive, giving up on a server that falls silent."""
        limits = aiohttp.ClientTimeout(connect=silence_seconds, sock_read=silence_seconds)
        try:
            response = await self._open("GET", path, params, limits)
        except _TRANSPORT_ERRORS as error:
            raise self._unreachable(error) from error
        async with response, aclosing(self._chunks(response)) as chunks:
            yield chunks

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
        try:
            while chunk := await response.content.readany():
                yield chunk
        except _TRANSPORT_ERRORS as error:
            raise self._unreachable(error) from error

    async def _open(
        self,
        method: str,
        path: str,
        params: Params | None,
        limits: aiohttp.ClientTimeout,
        data: bytes | _FencedBody | None = None,
        content_type: str = JSON,
    ) -> aiohttp.ClientResponse:
        credentials = self._credentials
        configuration = credentials.configuration
        began_at = time.monotonic()
        refused = False
        while True:
            if refused or credentials.stale:
                with anyio.move_on_after(limits.total or limits.connect):
                    await credentials.reload(used_at=began_at)
            headers = {"Content-Type": content_type}
            if credentials.authorization:
                headers["Authorization"] = credentials.authorization
            if self._session.closed:
                raise UnreachableError("not sent, since Muster is stopping")
            response = await self._session.request(
                method,
                credentials.server + path,
                params=params,
                data=data,
                headers=headers,
                timeout=limits,
                allow_redirects=False,
                proxy=configuration.proxy,
                server_hostname=configuration.tls_server_name,
            )
            if response.status < HTTPStatus.MULTIPLE_CHOICES:
                return response
            body = await response.read()
            if refused or response.status != HTTPStatus.UNAUTHORIZED:
                raise _api_error(response, body)  # In a variable, it would make a reference cycle.
            refused = True

    def _unreachable(self, error: Exception) -> UnreachableError:
        if isinstance(error.__cause__, _FencedError):
            return UnreachableError("not sent, since this replica has lost the Lease")
        cause = "timed out" if isinstance(error, TimeoutError) else " ".join(str(error).split())
        return UnreachableError(f"no answer from {self._credentials.server}: {cause}")


class _Status(msgspec.Struct):
    reason: str = ""
    message: str = ""


def _api_error(response: aiohttp.ClientResponse, body: bytes) -> ApiError:
    try:
        status = msgspec.json.decode(body, type=_Status)
    except ValueError:
        # Proxies, and the server's own rate limiter, answer in plain text or HTML.
        text = " ".join(body.decode(errors="replace").split())
        status = _Status(message=text[:_LONGEST_MESSAGE])
    retry_after = response.headers.get("Retry-After", "")
    return ApiError(
        response.status,
        status.reason or response.reason or "",
        status.message,
        float(retry_after) if retry_after.isdecimal() else None,
    )


@lru_cache(maxsize=16)
def _whole_call(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds)
