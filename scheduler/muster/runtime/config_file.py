"""Follows the `--config` file, and decides which config is in use: the last one that was good.

The file is read once a second, which notices a write, a rename and a swapped symlink alike. What it
holds counts only once two reads in a row agree, since a writer may be halfway.
"""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio
import structlog

from muster.framework import Framework, WatchedKind
from muster.framework.config import CONSTRAINT_PLUGINS, Config
from muster.kube import kinds
from muster.kube.bounded import read_bytes
from muster.kube.client import ApiError, Client, KubeError
from muster.kube.credentials import load_credentials
from muster.kube.discovery import api_path
from muster.kube.documents import parse_documents
from muster.model.errors import InputError
from muster.runtime import clock
from muster.runtime.loops import MainLoop
from muster.runtime.publisher import published_config
from muster.state.state import State

log = structlog.get_logger()

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_TIMEOUT_SECONDS = 5
_LONGEST_REFUSAL = 1000


class Loaded(NamedTuple):
    config: Config
    framework: Framework


class _UnwatchableError(InputError):
    """The config may become good with no edit, when a definition or a right is added."""


class ConfigFile:
    loaded: Loaded  # The config in use.

    def __init__(
        self, path: Path | None, kubeconfig: Path | None, lease: str, *, gangs_from_owners: bool
    ) -> None:
        """Raises if the file is bad, unless a config has been published under this Lease's name."""
        self.refusal = ""  # Why the config in use is not the file's.
        self._path = path
        self._gangs_from_owners = gangs_from_owners
        # Stdin or a pipe can be read only once.
        self._is_followed = bool(
            path and path != Path("-") and (path.is_file() or not path.exists())
        )
        self._content = self._read()
        self._retry_at = math.inf
        try:
            self.loaded = self._load(self._parse(self._documents()))
            if _required_kinds(self.loaded.framework):
                with suppress(KubeError):  # The service says so, if the API server is unusable.
                    anyio.run(self._check_at_start, kubeconfig)
        except InputError as error:
            self._note_refusal(error)
            try:
                self.loaded = self._load(self._parse([anyio.run(_fetch, kubeconfig, lease)]))
            except (InputError, KubeError):
                if not isinstance(error, _UnwatchableError):
                    raise InputError(self.refusal) from error
                self.refusal = ""  # With no other config to use, the watch waits for its kind.

    async def next_good(
        self, client: Client, main: MainLoop, changed: Callable[[], Awaitable[None]]
    ) -> None:
        """Return once `loaded` is another config. Meanwhile `changed` hears of each `refusal`."""
        if not self._is_followed:
            await anyio.sleep_forever()
        seen = self._content
        while True:
            await anyio.sleep(_POLL_SECONDS)
            last, seen = seen, await anyio.to_thread.run_sync(self._read, abandon_on_cancel=True)
            if seen != last or (seen == self._content and clock.now() < self._retry_at):
                continue
            before, self._content, self._retry_at = self.refusal, seen, math.inf
            try:
                loaded = await main.call(self._load_if_changed)  # Plugins run only on that loop.
                if loaded:
                    await _check_kinds(client, loaded.framework)
            except InputError as error:
                self._note_refusal(error)
                if self.refusal != before:
                    log.error("refused the config; the last good one stays", cause=self.refusal)
                    await changed()
            except KubeError as error:
                log.warning("cannot check the new config yet", error=str(error))
                self._retry_at = clock.now() + _RETRY_SECONDS
            else:
                self.refusal = ""
                if loaded:
                    self.loaded = loaded
                    return
                if before:
                    log.info("the config file is good again")
                    await changed()

    def _read(self) -> bytes | str:
        """The file's content, or why it cannot be read."""
        try:
            return read_bytes(self._path) if self._path else b""
        except OSError as error:
            return str(error.strerror)
        except InputError as error:
            return str(error)

    def _documents(self) -> list[object]:
        if isinstance(self._content, str):
            raise InputError(self._content)
        return parse_documents(self._content)

    def _parse(self, documents: list[object]) -> Config:
        return Config.of_file(documents, gangs_from_owners=self._gangs_from_owners)

    def _load(self, config: Config) -> Loaded:
        try:
            framework = Framework(config, clock.now_ns)
            kinds.watched(framework)
            State(framework, ())  # It builds the rest of what plugins have added.
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot start the plugins: {error!r}") from error
        return Loaded(config, framework)

    async def _load_if_changed(self) -> Loaded | None:
        documents = self._documents()
        if (config := self._parse(documents)) == self.loaded.config:
            return None
        if not documents:
            raise InputError("the file is empty; for the defaults, write {}")
        return self._load(config)

    async def _check_at_start(self, kubeconfig: Path | None) -> None:
        try:
            credentials = await load_credentials(kubeconfig)
        except InputError:
            return  # The service says so.
        async with Client(credentials, connections=1) as client:
            await _check_kinds(client, self.loaded.framework)

    def _note_refusal(self, error: InputError) -> None:
        cause = f"{self._path or 'the default config'}: {error}"[:_LONGEST_REFUSAL]
        self.refusal = cause.encode(errors="backslashreplace").decode()
        if isinstance(error, _UnwatchableError):
            self._retry_at = clock.now() + _RETRY_SECONDS


async def _fetch(kubeconfig: Path | None, lease: str) -> object:
    credentials = await load_credentials(kubeconfig)
    async with Client(credentials, connections=1) as client:
        return await published_config(client, credentials.namespace, lease)


def _required_kinds(framework: Framework) -> list[WatchedKind]:
    """Those that the config has brought in, and without whose lists nothing is scheduled."""
    added = (kind for kind, plugin in framework.kinds.items() if plugin not in CONSTRAINT_PLUGINS)
    return [kind for kind in added if not kind.optional]


async def _check_kinds(client: Client, framework: Framework) -> None:
    for kind in _required_kinds(framework):
        path = f"{api_path(kind.api_version)}/{kind.plural}"
        try:
            await client.request("GET", path, params={"limit": 1}, timeout_seconds=_TIMEOUT_SECONDS)
        except ApiError as error:
            if not error.lasting:
                raise
            cause = f"plugin {framework.kinds[kind]} cannot list {kind.plural}: {error}"
            raise _UnwatchableError(cause) from error
