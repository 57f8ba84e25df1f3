"""Follows one collection for ever: list, watch, resume, and list again when history has gone.

Whatever the network does, the changes delivered add up to the collection's true contents.
Deliveries never overlap, and only cancelling `run` interrupts one.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

import anyio
import msgspec
import structlog

from muster.kube.changes import Change, Inventory, LineBuffer, Removed, Updated
from muster.kube.client import ApiError, Client, KubeError, Params
from muster.kube.wire.nesting import at_any_depth

__all__ = ["Change", "Removed", "Updated", "Watch"]

log = structlog.get_logger()

_PAGE_SIZE = 500
_PAGE_TIMEOUT_SECONDS = 60
_SEND_SECONDS = 0.001  # Lets a request go out before decoding holds up the loop.
_SHORTEST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 15.0
_LONGEST_CATCH_UP_SECONDS = 1.0
_CATCH_UP_POLL_SECONDS = 0.01
# 504 is the answer to a version from the future, as after etcd is restored from a backup.
_CANNOT_RESUME = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)
_REFUSALS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "the API server does not accept our credentials",
    HTTPStatus.FORBIDDEN: "RBAC does not let us list and watch this collection",
}


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str
    continue_token: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct):
    metadata: _ListMetadata
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    code: int = HTTPStatus.INTERNAL_SERVER_ERROR
    reason: str = ""
    message: str = ""


_decode_page = msgspec.json.Decoder(_Page).decode
_decode_event = msgspec.json.Decoder(_Event).decode


class Watch:
    """Delivers the changes under `path`. A connection silent for `silence_seconds` is replaced."""

    def __init__(
        self,
        client: Client,
        path: str,
        deliver: Callable[[list[Change]], Awaitable[None]],
        *,
        silence_seconds: float = 60,
        optional: bool = False,
        note_access: Callable[[bool], Awaitable[None]] | None = None,
        dispensable: bool = False,
        not_older_than: str = "",
    ) -> None:
        """An `optional` collection that RBAC forbids counts as synced, and is still retried.

        `note_access` hears False when RBAC forbids it, and True after each list or watch.
        A `dispensable` one counts as synced after any refusal, as when its webhook is down.
        With `not_older_than`, a version, the server may take the first list from its cache.
        """
        self._note_access = note_access
        self._optional = optional
        self._dispensable = dispensable
        self.synced = anyio.Event()
        self._client = client
        self._path = path
        self._deliver = deliver
        self._silence_seconds = silence_seconds
        self._inventory = Inventory()
        self._version: str | None = None  # None: the next step is a list
        self._changed_version = ""
        self._not_older_than = not_older_than
        self._list_seconds = 0.0
        self._listed = anyio.Event()
        self._served = True
        self._pause_seconds = _SHORTEST_PAUSE_SECONDS
        self._attempt = anyio.CancelScope()
        self._delivering = anyio.Lock(fast_acquire=True)
        self._heard_at = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        """Since the server last sent a list, a change or a bookmark, or ended a watch on time."""
        return time.monotonic() - self._heard_at

    @property
    def changed_version(self) -> str:
        """No change that has been delivered is newer than this. It is empty during a list.

        Bookmarks do not move it, so another watch gets here without waiting for one.
        """
        return self._changed_version if self._version else ""

    async def run(self) -> None:
        """Return only after `withdraw`. A 404 is retried, since a load balancer may send one."""
        while self._served:
            with anyio.CancelScope() as self._attempt:
                await self._follow()

    async def catch_up(self, version: str = "") -> None:
        """Return once all changes up to `version` have been delivered, or without one, up to now.

        A watch that lags, or that has no news to prove that it does not, gives way to a list.
        """
        with suppress(KubeError, _GarbledError, ValueError):  # Versions need not be numbers.
            before = int(self._version or "")
            with anyio.move_on_after(_LONGEST_CATCH_UP_SECONDS):
                present = int((await self._fetch({"limit": 1})).metadata.resource_version)
                # The present lies behind us once etcd has been restored from a backup.
                if before <= present and await self._reaches(int(version or present)):
                    return
        await self.resync()

    async def _reaches(self, version: int) -> bool:
        """Waits no longer than a list would take."""
        deadline = time.monotonic() + self._list_seconds
        while True:
            async with self._delivering:
                if int(self._version or 0) >= version:
                    return True
            if time.monotonic() > deadline:
                return False
            await anyio.sleep(_CATCH_UP_POLL_SECONDS)

    async def resync(self) -> None:
        """Return once a list that began after this call is delivered, or is done without."""
        async with self._delivering:
            if not self._served:
                return
            if self._listed.is_set():
                self._listed = anyio.Event()
            self._version, self._not_older_than = None, ""
            self._attempt.cancel()
        await self._listed.wait()

    async def withdraw(self) -> None:
        """Deliver the removal of every object and end the watch, as the kind is gone."""
        async with self._delivering:
            self._served = False
            self._attempt.cancel()
            self._inventory.begin_list()
            await self._end_list([], version=None)

    async def _follow(self) -> None:
        """One connection's worth of work, and the pause before the next."""
        retry_after = 0.0
        try:
            await self._watch(self._version or await self._list())
        except ApiError as error:
            retry_after = error.retry_after_seconds or 0.0
            if error.status == HTTPStatus.FORBIDDEN and self._note_access:
                await self._note_access(False)
            self._note_refusal(error)
            if self._dispensable:
                self._count_as_listed()
        except KubeError as error:
            log.warning("watch interrupted", path=self._path, error=str(error))
        except _GarbledError as error:
            log.warning("watch garbled; listing again", path=self._path, error=str(error))
            self._version = None
        pause = self._pause_seconds
        self._pause_seconds = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        await anyio.sleep(retry_after + random.uniform(pause / 2, pause))

    def _note_refusal(self, error: ApiError) -> None:
        if error.status in _CANNOT_RESUME:
            log.info("watch cannot resume; listing again", path=self._path, error=str(error))
            self._version = None
        elif error.status == HTTPStatus.FORBIDDEN and self._optional:
            if not self.synced.is_set():
                log.warning("going on without an optional kind that RBAC forbids", path=self._path)
            self._heard_at = time.monotonic()
            self._count_as_listed()
        elif error.status in _REFUSALS:
            log.error(_REFUSALS[error.status], path=self._path, error=str(error))
        else:
            log.warning("watch refused", path=self._path, error=str(error))

    async def _list(self) -> str:
        self._inventory.begin_list()
        began_at = time.monotonic()
        # With no resourceVersion the read is consistent. With "0", the limit would be ignored.
        first: dict[str, str | int] = {"limit": _PAGE_SIZE}
        if self._not_older_than:
            first["resourceVersion"], self._not_older_than = self._not_older_than, ""
            first["resourceVersionMatch"] = "NotOlderThan"
        page = await self._fetch(first)
        while token := page.metadata.continue_token:
            # The server encodes the next page while this one is decoded.
            following = asyncio.create_task(self._fetch({"limit": _PAGE_SIZE, "continue": token}))
            try:
                await anyio.sleep(_SEND_SECONDS)
                async with self._delivering:
                    await self._deliver_any(self._take(page))
                page = await following
            finally:
                following.cancel()
        async with self._delivering:
            await self._end_list(self._take(page), page.metadata.resource_version)
        self._list_seconds = time.monotonic() - began_at
        return page.metadata.resource_version

    async def _fetch(self, params: Params) -> _Page:
        body = await self._client.request(
            "GET", self._path, params=params, timeout_seconds=_PAGE_TIMEOUT_SECONDS
        )
        with _decoding():
            return at_any_depth(_decode_page, body)

    def _take(self, page: _Page) -> list[Change]:
        """Empties the page, whose items keep all of its bytes alive."""
        items, page.items = page.items, None
        with _decoding():
            return self._inventory.listed(items or ())

    async def _end_list(self, changes: list[Change], version: str | None) -> None:
        # Removals go first, so that they free capacity before the page's objects take it.
        await self._deliver_any(self._inventory.end_list() + changes)
        if version and self._note_access:
            await self._note_access(True)
        self._version, self._heard_at = version, time.monotonic()
        self._changed_version = version or ""
        self._count_as_listed()

    def _count_as_listed(self) -> None:
        self._listed.set()
        self.synced.set()

    async def _watch(self, version: str) -> None:
        # Bookmarks are not guaranteed, so we ask the server to hang up well within our deadline.
        # Silence for longer than that can then only be a dead connection.
        seconds = max(1, int(self._silence_seconds * random.uniform(0.5, 0.75)))
        params: dict[str, str | int] = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": seconds,
        }
        opened_at = anyio.current_time()
        buffer = LineBuffer()
        async with self._client.stream(
            self._path, params=params, silence_seconds=self._silence_seconds
        ) as chunks:
            if self._note_access:
                await self._note_access(True)
            async for chunk in chunks:
                async with self._delivering:
                    await self._consume(buffer.feed(chunk))
        if anyio.current_time() - opened_at >= seconds:
            self._heard_at = time.monotonic()
            self._pause_seconds = _SHORTEST_PAUSE_SECONDS

    async def _consume(self, lines: list[bytes]) -> None:
        changes: list[Change] = []
        try:
            with _decoding():
                for line in lines:
                    changes += self._apply(at_any_depth(_decode_event, line))
        except (ApiError, _GarbledError):
            # The lines before a bad one are already in the inventory, so no relist would show them.
            await self._deliver_any(changes)
            raise
        await self._deliver_any(changes)
        self._heard_at = time.monotonic()

    def _apply(self, event: _Event) -> list[Change]:
        if event.type == "ERROR":
            failure = msgspec.json.decode(event.object, type=_Failure)
            raise ApiError(failure.code, failure.reason, failure.message)
        changes, self._version = self._inventory.watched(event.type, event.object)
        if event.type != "BOOKMARK":
            self._changed_version = self._version
        self._pause_seconds = _SHORTEST_PAUSE_SECONDS
        return changes

    async def _deliver_any(self, changes: list[Change]) -> None:
        if changes:
            await self._deliver(changes)


class _GarbledError(Exception):
    """The server sent something unreadable. Unlike a `DecodeError`, it cannot be `deliver`'s."""


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _GarbledError(error) from error
