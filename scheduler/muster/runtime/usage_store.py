"""Keeps each tenant's past use in a ConfigMap, so that fair shares survive a restart.

Nothing is overwritten unread: a stored history is either taken in, or moved to another key. No
failure here stops scheduling.
"""

from http import HTTPStatus

import anyio
import msgspec
import structlog

from muster.kube.client import APPLY_PATCH, MERGE_PATCH, ApiError, Client, KubeError
from muster.kube.wire.usage import read_history, write_history
from muster.model.errors import InputError
from muster.model.wire import Metadata
from muster.runtime.actor import Actor
from muster.state.events import HistoryLoaded

log = structlog.get_logger()

_KEY = "usage.json"
_UNREADABLE_KEY = "unreadable"
_TIMEOUT_SECONDS = 5


class _ConfigMap(msgspec.Struct):
    metadata: Metadata
    data: dict[str, str] = {}


class UsageStore:
    def __init__(self, actor: Actor, client: Client, namespace: str, name: str) -> None:
        self._actor = actor
        self._client = client
        self._name = name
        self._path = f"/api/v1/namespaces/{namespace}/configmaps/{name}"
        self._log = log.bind(config_map=f"{namespace}/{name}")
        self._known: str | None = None  # The text that we last read or wrote.
        self._unreadable = False
        self._warned: set[str] = set()
        self._saving = anyio.Lock()

    async def run(self) -> None:
        while True:
            half_life = self._actor.state.framework.coordinator.config.half_life_seconds
            await anyio.sleep(min(max(half_life / 10, 1), 60))
            await self.save()

    async def load(self) -> None:
        try:
            await self._read()
        except (KubeError, msgspec.DecodeError) as error:
            self._warn_once("cannot load the usage history", error=str(error))

    async def save(self) -> None:
        async with self._saving:
            try:
                if self._actor.state.leading and self._client.may_write():
                    await self._write(await self._read())
            except (KubeError, msgspec.DecodeError) as error:
                self._warn_once("cannot store the usage history", error=str(error))

    async def _read(self) -> _ConfigMap | None:
        try:
            body = await self._client.request("GET", self._path, timeout_seconds=_TIMEOUT_SECONDS)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        stored = msgspec.json.decode(body, type=_ConfigMap)
        if (text := stored.data.get(_KEY)) != self._known:
            self._known, self._unreadable = text, False
            try:
                if text is not None:
                    await self._actor.apply(HistoryLoaded(*read_history(text)))
            except InputError as error:
                self._unreadable = True
                self._log.warning(
                    "cannot read the usage history", error=str(error), moves_to=_UNREADABLE_KEY
                )
        return stored

    async def _write(self, stored: _ConfigMap | None) -> None:
        await self._actor.apply()  # The accounts' time stands still in a quiet cluster.
        accounts = self._actor.state.views.accounts
        history = self._actor.state.views.usage_history()
        if not (history or self._unreadable) or not self._client.may_write():
            return
        text, dropped = write_history(history, accounts.now, accounts.capacity)
        if stored is None:
            await self._create(text)
        else:
            kept = {_UNREADABLE_KEY: self._known} if self._unreadable else {}
            version = {"resourceVersion": stored.metadata.resource_version}
            patch = {"metadata": version, "data": {_KEY: text, **kept}}
            await self._client.request("PATCH", self._path, patch, content_type=MERGE_PATCH)
        self._known, self._unreadable = text, False
        if dropped:
            self._warn_once("the usage history is full", tenants_left_out=dropped)
        else:
            self._warned.clear()

    async def _create(self, text: str) -> None:
        """By server-side apply, since RBAC can limit that to one name, and a POST it cannot."""
        metadata = {"name": self._name, "labels": {"app.kubernetes.io/name": "muster"}}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {_KEY: text}}
        await self._client.request(
            "PATCH", self._path, body, content_type=APPLY_PATCH, params={"fieldManager": "muster"}
        )

    def _warn_once(self, event: str, **fields: object) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self._log.warning(event, **fields)
