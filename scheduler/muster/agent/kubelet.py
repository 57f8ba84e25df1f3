"""The kubelet's folder of sockets, and the calls that the agent makes to it."""

import fcntl
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import anyio
import grpc
import structlog

from muster.agent import protocol
from muster.agent.pods import Allocations, read_allocations
from muster.model.errors import InputError

log = structlog.get_logger()

_CALL_SECONDS = 5
_CHANNEL_OPTIONS = (
    # The kubelet rejects the default authority, which is the socket's path.
    ("grpc.default_authority", "localhost"),
    # A shared connection would remember its failures, and back off from a kubelet that is back.
    ("grpc.use_local_subchannel_pool", 1),
)

_M = TypeVar("_M", bound=protocol.Message)


class KubeletError(Exception):
    """A call to the kubelet did not succeed."""


class Kubelet:
    def __init__(self, folder: Path) -> None:
        self.plugins = folder.absolute() / "device-plugins"
        self._registry = self.plugins / "kubelet.sock"
        self._pod_resources = folder.absolute() / "pod-resources" / "kubelet.sock"

    @asynccontextmanager
    async def sole_agent(self) -> AsyncIterator[None]:
        """Wait for any other agent on this node to end, since the two would trade sockets."""
        try:
            descriptor = os.open(self.plugins, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise InputError(f"cannot open {self.plugins}: {error.strerror}") from error
        try:
            while not _lock(descriptor):
                log.warning("another agent serves this node; waiting for it to end")
                await anyio.sleep(_CALL_SECONDS)
            yield
        finally:
            os.close(descriptor)

    def instance(self) -> tuple[int, int] | None:
        """A value that changes when the kubelet restarts. None while it has no socket."""
        try:
            status = self._registry.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def nvidia_plugin(self) -> str | None:
        """The socket of NVIDIA's device plugin, if it runs. A file left behind does not count."""
        sockets = sorted(self.plugins.glob("nvidia*.sock"))
        return next((path.name for path in sockets if _is_listening(path)), None)

    async def register(self, registration: protocol.Registration) -> None:
        await _call(self._registry, protocol.REGISTER, registration, protocol.Message)

    async def allocations(self) -> Allocations:
        method, nothing = protocol.LIST_POD_RESOURCES, protocol.Message()
        listing = await _call(self._pod_resources, method, nothing, protocol.NodeResources)
        return read_allocations(listing)


async def _call(path: Path, method: str, request: protocol.Message, answer: type[_M]) -> _M:
    try:
        async with grpc.aio.insecure_channel(f"unix:{path}", _CHANNEL_OPTIONS) as channel:
            call = channel.unary_unary(method, protocol.encode, protocol.decoder(answer))
            return await call(request, timeout=_CALL_SECONDS)
    except grpc.aio.AioRpcError as error:
        raise KubeletError(f"no answer from the kubelet at {path}: {error.details()}") from error


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except OSError:
            pass  # The socket is busy or forbidden, so something listens.
    return True
