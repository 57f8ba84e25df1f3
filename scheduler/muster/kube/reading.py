"""Reads a cluster once, as the caller, into the events and values that the scheduler would see.

Nothing here writes. A failure is an `InputError`. What is left out of an answer is noted in `gaps`.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import msgspec

from muster.kube import kinds
from muster.kube.client import Client, KubeError
from muster.kube.credentials import load_credentials
from muster.kube.discovery import api_path, first_served
from muster.kube.wire.nesting import at_any_depth
from muster.model.errors import InputError, quoted
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.wire import Raw, object_key
from muster.state.events import Event, NodeUpdated, PodUpdated

T = TypeVar("T")

EVERYWHERE = ""  # In place of a namespace.

_PAGE_SIZE = 500
_CONNECTIONS = 8
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


class ForbiddenError(InputError):
    """The caller lacks a right."""


class _Metadata(msgspec.Struct):
    namespace: str = ""
    name: str = ""
    continue_token: str = msgspec.field(default="", name="continue")


class _Item(msgspec.Struct):
    metadata: _Metadata


class _Page(msgspec.Struct):
    metadata: _Metadata
    items: list[msgspec.Raw] | None = None


class Reader:
    def __init__(self, client: Client, namespace: str) -> None:
        self.namespace = namespace  # The caller's own.
        self.gaps: list[str] = []
        self._client = client

    async def fetch(
        self, path: str, into: type[T], what: str, review: object = None, **params: str
    ) -> T | None:
        """None if it does not exist. A review is a question that is posted, and never stored."""
        try:
            method = "GET" if review is None else "POST"
            body = await self._client.request(method, path, review, params=params)
            return msgspec.json.decode(body, type=into)
        except KubeError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            if error.status == HTTPStatus.FORBIDDEN:
                raise ForbiddenError(f"you may not {what}") from error
            raise InputError(f"cannot {what}: {error}") from error
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InputError(f"cannot {what}: the answer is not Kubernetes'") from error

    async def serves(self, kind: kinds.Kind) -> bool:
        try:
            return await first_served(self._client, kind.api_versions, kind.plural) is not None
        except (KubeError, msgspec.DecodeError) as error:
            raise InputError(f"cannot ask for {kind}: {error}") from error

    async def events(self, kind: kinds.Kind, namespace: str = EVERYWHERE) -> list[Event]:
        if kind.optional and not await self.serves(kind):
            return [kind.access(None)]
        return await self.objects(kind, kind.updated, namespace)

    async def objects(
        self, kind: kinds.Kind, read: Callable[[Raw], T], namespace: str = EVERYWHERE
    ) -> list[T]:
        """One for each object. A custom kind that the cluster does not serve has none."""
        what = _describe(kind, namespace)
        try:
            # Asked first, since RBAC refuses a list even of a kind that does not exist.
            if not kind.custom:
                return await self._list(kind, read, namespace)
            if answer := await first_served(self._client, kind.api_versions, kind.plural):
                as_served = msgspec.structs.replace(kind, api_version=answer.api_version)
                return await self._list(as_served, read, namespace)
        except KubeError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                raise ForbiddenError(f"you may not list {what}") from error
            raise InputError(f"cannot list {what}: {error}") from error
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InputError(f"cannot list {what}: the answer is not Kubernetes'") from error
        return []

    async def permitted_events(
        self, wanted: Iterable[kinds.Kind], namespace: str = EVERYWHERE
    ) -> list[Event]:
        """The events of those kinds that the caller may list. The others are one gap."""
        events: list[Event] = []
        refused = []
        for kind in wanted:
            try:
                events += await self.events(kind, namespace)
            except ForbiddenError:
                refused.append(str(kind))
        if refused:
            self.gaps.append(f"you may not list {', '.join(refused)}, so this may be incomplete")
        return events

    async def nodes(self) -> list[Node]:
        events = await self.events(kinds.NODE)
        return [event.node for event in events if isinstance(event, NodeUpdated)]

    async def pods(self, namespace: str = EVERYWHERE) -> list[Pod]:
        events = await self.events(kinds.POD, namespace)
        return [event.pod for event in events if isinstance(event, PodUpdated)]

    async def _list(self, kind: kinds.Kind, read: Callable[[Raw], T], namespace: str) -> list[T]:
        path = collection_path(kind, namespace)
        params: dict[str, str | int] = {"limit": _PAGE_SIZE}
        found: list[T] = []
        while True:
            body = await self._client.request("GET", path, params=params)
            page = at_any_depth(msgspec.json.Decoder(_Page).decode, body)
            found += (each for raw in page.items or () if (each := self._read(kind, read, raw)))
            if not page.metadata.continue_token:
                return found
            params["continue"] = page.metadata.continue_token

    def _read(self, kind: kinds.Kind, read: Callable[[Raw], T], raw: msgspec.Raw) -> T | None:
        try:
            return at_any_depth(read, raw)
        except (msgspec.MsgspecError, InputError) as error:
            metadata = at_any_depth(msgspec.json.Decoder(_Item).decode, raw).metadata
            key = object_key(metadata.namespace, metadata.name)
            self.gaps.append(f"cannot read {kind.name} {key}: {error}")
            return None


@asynccontextmanager
async def open_reader(kubeconfig: Path | None, context: str | None) -> AsyncIterator[Reader]:
    credentials = await load_credentials(kubeconfig, context)
    async with Client(credentials, connections=_CONNECTIONS) as client:
        yield Reader(client, credentials.namespace)


def collection_path(kind: kinds.Kind, namespace: str) -> str:
    if namespace == EVERYWHERE or not kind.namespaced:
        return f"{api_path(kind.api_version)}/{kind.plural}"
    return f"{api_path(kind.api_version)}/namespaces/{checked_namespace(namespace)}/{kind.plural}"


def checked_namespace(namespace: str) -> str:
    if not _NAMESPACE.fullmatch(namespace):
        raise InputError(f"{quoted(namespace)} is not the name of a namespace")
    return namespace


def kind_named(name: str) -> kinds.Kind:
    return next(kind for kind in kinds.BUILT_IN if kind.name == name)


def _describe(kind: kinds.Kind, namespace: str) -> str:
    if not kind.namespaced:
        return str(kind)
    where = "all namespaces" if namespace == EVERYWHERE else f"the namespace {namespace}"
    return f"{kind} in {where}"
