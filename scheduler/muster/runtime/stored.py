"""Keeps a document of the leader's in a ConfigMap. No failure here stops scheduling.

Nothing is overwritten unread: a stored document is taken in, left alone, or moved to another key.
A write names the version that was read while the Lease was held, so a deposed leader's fails.
"""

from abc import ABC, abstractmethod

import anyio
import msgspec
import structlog

from muster.kube import config_maps
from muster.kube.client import Client, KubeError
from muster.kube.wire.config_maps import ConfigMap, config_map_path
from muster.kube.writes import merge
from muster.model.errors import InputError
from muster.model.wire import NewerVersionError
from muster.runtime.actor import Actor

log = structlog.get_logger()

_UNREADABLE_KEY = "unreadable"


class StoredDocument(ABC):
    key: str
    title: str
    leaves_newer_alone: bool  # Or else it is moved, like a damaged one.

    def __init__(self, actor: Actor, client: Client, namespace: str, name: str) -> None:
        self._actor = actor
        self._client = client
        self._namespace = namespace
        self._name = name
        self._log = log.bind(config_map=f"{namespace}/{name}")
        self._known: str | None = None  # The text that we last read or wrote.
        self._unreadable = False
        self._warned: set[str] = set()
        self._saving = anyio.Lock()

    async def load(self) -> None:
        try:
            await self._note(await self._get())
        except (KubeError, msgspec.DecodeError, NewerVersionError) as error:
            self._warn_once(f"cannot load {self.title}", error=str(error))

    async def save(self) -> bool:
        """Returns whether all is stored."""
        async with self._saving:
            try:
                return await self._save()
            except (KubeError, msgspec.DecodeError, NewerVersionError) as error:
                self._warn_once(f"cannot store {self.title}", error=str(error))
                return False

    @abstractmethod
    async def _take_in(self, text: str | None) -> None:
        """Raises `InputError` if the text cannot be read."""

    @abstractmethod
    async def _dump(self) -> str | None:
        """None if there is nothing to write."""

    def _is_news(self, text: str | None) -> bool:
        return text != self._known

    def _may_write(self) -> bool:
        return self._actor.state.leading and self._client.may_write()

    async def _save(self) -> bool:
        stored = await self._get() if self._may_write() else None
        if not self._may_write():
            return False
        await self._note(stored)
        await self._actor.apply()  # The state's time stands still in a quiet cluster.
        if not self._may_write():
            return False
        if (text := await self._dump()) is None:
            return True
        if stored is None:
            stored = await config_maps.create(self._client, self._namespace, self._name)
            if self.key in stored.data:
                return False  # Another replica has been quicker.
        kept = {_UNREADABLE_KEY: self._known} if self._unreadable else {}
        version = {"resourceVersion": stored.metadata.resource_version}
        patch = {"metadata": version, "data": {self.key: text, **kept}}
        await merge(self._client, config_map_path(self._namespace, self._name), patch)
        self._known, self._unreadable = text, False
        self._warned.clear()
        return True

    async def _get(self) -> ConfigMap | None:
        return await config_maps.read(self._client, self._namespace, self._name)

    async def _note(self, stored: ConfigMap | None) -> None:
        text = stored.data.get(self.key) if stored else None
        if not self._is_news(text):
            return
        try:
            await self._take_in(text)
            self._known, self._unreadable = text, False
        except InputError as error:
            if self.leaves_newer_alone and isinstance(error, NewerVersionError):
                raise
            await self._take_in(None)
            self._known, self._unreadable = text, True
            fields = {"error": str(error), "moves_to": _UNREADABLE_KEY}
            self._log.warning(f"cannot read {self.title}", **fields)

    def _warn_once(self, event: str, **fields: object) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self._log.warning(event, **fields)
