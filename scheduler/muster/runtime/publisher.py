"""Publishes the leader's scheduler names and config, so that the CLI can plan as it does.

A replica that starts on a bad config reads it too. No failure here stops scheduling.
"""

from collections.abc import Callable
from contextlib import suppress

import msgspec
import structlog
from msgspec.structs import replace

from muster.framework.config import Config
from muster.kube import config_maps
from muster.kube.client import Client, KubeError
from muster.kube.wire.publication import (
    CONFIG_MAP,
    HEARTBEAT_SECONDS,
    Publication,
    read_publication,
)
from muster.model.errors import InputError
from muster.model.wire import Wire
from muster.runtime import clock
from muster.runtime.wakeup import Wakeup

log = structlog.get_logger()

_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_RESTORE_SECONDS = 60  # In case someone has deleted it. An unchanged one is not stored again.
_TIMEOUT_SECONDS = 2


class _User(Wire, frozen=True):
    username: str = ""
    groups: tuple[str, ...] = ()


class _ReviewStatus(Wire, frozen=True):
    user_info: _User


class _Review(Wire, frozen=True):
    status: _ReviewStatus


async def published_config(client: Client, namespace: str, name: str) -> object:
    with suppress(msgspec.DecodeError):
        stored = await config_maps.read(client, namespace, CONFIG_MAP)
        if stored and name in stored.data:
            return read_publication(stored.data[name]).config
    raise InputError(f"{name} has published no config")


class Publisher:
    def __init__(self, client: Client, namespace: str, name: str, record: Publication) -> None:
        self._client = client
        self._namespace = namespace
        self._name = name
        self._record = record
        self._failing = False
        self._changed = Wakeup()

    async def change(self, config: Config, missing_policies: tuple[str, ...], refusal: str) -> None:
        self._record = replace(
            self._record,
            config=msgspec.to_builtins(config),
            missing_policies=missing_policies,
            config_refusal=refusal,
        )
        self._changed.set()

    async def begin_term(self) -> None:
        with suppress(KubeError, msgspec.DecodeError):
            body = await self._client.request(
                "POST", _REVIEWS, {}, timeout_seconds=_TIMEOUT_SECONDS
            )
            user = msgspec.json.decode(body, type=_Review).status.user_info
            self._record = replace(self._record, user=user.username, groups=user.groups)
        await self._publish(alive=True)

    async def run(self, leads: Callable[[], bool]) -> None:
        while True:
            beats = self._failing or not self._record.leader_elect
            await self._changed.wait(HEARTBEAT_SECONDS if beats else _RESTORE_SECONDS)
            if leads() and self._client.may_write():
                await self._publish(alive=True)

    async def sign_off(self) -> None:
        """Mark the record as stopped, once `run` has ended. A released Lease says as much."""
        if not self._record.leader_elect:
            await self._publish(alive=False)

    async def _publish(self, *, alive: bool) -> None:
        beats = alive and not self._record.leader_elect
        record = replace(self._record, renewed_at=round(clock.now(), 3) if beats else None)
        try:
            await config_maps.write_key(
                self._client,
                self._namespace,
                CONFIG_MAP,
                self._name,
                msgspec.json.encode(record).decode(),
                timeout_seconds=_TIMEOUT_SECONDS,
            )
        except KubeError as error:
            if not self._failing:
                log.warning("cannot publish the config", config_map=CONFIG_MAP, error=str(error))
            self._failing = True
        else:
            self._failing = False
