"""The device plugin of one resource. No call names its resource, so each has its own socket."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import anyio
import grpc
import structlog

from muster.agent import protocol
from muster.agent.allocator import Allocator, RefusalError
from muster.agent.devices import cards_of, grant
from muster.agent.kubelet import Kubelet, KubeletError
from muster.agent.mps import Mps
from muster.agent.protocol import Choices, Device, DeviceIds, Devices, Grants, Message, Selection
from muster.agent.strategy import DeviceListStrategy
from muster.agent.view import NodeView
from muster.model.resources import GPU as WHOLE_CARD

log = structlog.get_logger()

_OPTIONS = protocol.Options(pre_start_required=True, offers_preference=True)
# How long the kubelet may take to open its stream, once it has accepted a registration.
_CONNECT_SECONDS = 10
# The kubelet allows the call 30 s, and takes over 10 s to try again after a refusal.
_DELETED_POD_SECONDS = 10
_RETRY_SECONDS = 0.2

_M = TypeVar("_M", bound=Message)


class DevicePlugin:
    def __init__(
        self,
        resource: str,
        kubelet: Kubelet,
        view: NodeView,
        mps: Mps,
        strategy: DeviceListStrategy,
    ) -> None:
        self._grant = partial(grant, resource, mps=mps, strategy=strategy)
        self._resource = resource
        self._kubelet = kubelet
        self._view = view
        self._mps = mps
        self._socket = kubelet.plugins / f"muster-{resource.partition('/')[2]}.sock"
        self._devices: tuple[Device, ...] = ()
        self._changed = anyio.Event()
        self._server: grpc.aio.Server | None = None
        self._registered_with: tuple[int, int] | None = None
        self._stream_due_at = 0.0
        self._streams = 0

    async def offer(self, devices: tuple[Device, ...]) -> None:
        """Have the kubelet know these devices, registering anew if it has forgotten this plugin."""
        if devices != self._devices:
            self._devices = devices
            self._changed.set()
            self._changed = anyio.Event()
        instance = self._kubelet.instance()
        if instance is None or (instance == self._registered_with and self._is_reachable()):
            return
        await self.stop()
        try:
            await self._serve()
            await self._kubelet.register(
                protocol.Registration(protocol.VERSION, self._socket.name, self._resource, _OPTIONS)
            )
        except KubeletError as error:
            log.warning("cannot register", resource=self._resource, error=str(error))
            return
        self._registered_with = instance
        self._stream_due_at = anyio.current_time() + _CONNECT_SECONDS
        log.info("registered", resource=self._resource, devices=len(devices))

    async def stop(self) -> None:
        if self._server is not None:
            await self._server.stop(grace=None)
            self._socket.unlink(missing_ok=True)
        self._server = self._registered_with = None

    def _is_reachable(self) -> bool:
        watched = self._streams > 0 or anyio.current_time() < self._stream_due_at
        return watched and self._socket.exists()

    async def _serve(self) -> None:
        methods = {
            "GetDevicePluginOptions": self._unary(self._options, Message),
            "GetPreferredAllocation": self._unary(self._prefer, Choices),
            "Allocate": self._unary(self._allocate, Selection),
            "PreStartContainer": self._unary(self._pre_start, DeviceIds),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(
                self._list_and_watch, protocol.decoder(Message), protocol.encode
            ),
        }
        handler = grpc.method_handlers_generic_handler(protocol.DEVICE_PLUGIN, methods)
        server = grpc.aio.server(handlers=[handler])
        try:
            server.add_insecure_port(f"unix:{self._socket}")
        except RuntimeError as error:
            raise KubeletError(f"cannot listen at {self._socket}") from error
        self._server = server
        await server.start()

    def _unary(
        self, method: Callable[[_M], Awaitable[Message]], kind: type[_M]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(request: _M, context: "grpc.aio.ServicerContext[_M, Message]") -> Message:
            try:
                return await method(request)
            except RefusalError as refusal:
                log.warning("refused a container", resource=self._resource, why=str(refusal))
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"muster: {refusal}")

        return grpc.unary_unary_rpc_method_handler(handle, protocol.decoder(kind), protocol.encode)

    async def _options(self, request: Message) -> Message:
        return _OPTIONS

    async def _list_and_watch(self, request: Message, context: object) -> AsyncIterator[Devices]:
        self._streams += 1
        try:
            while True:
                changed = self._changed
                yield Devices(self._devices)
                await changed.wait()
        finally:
            self._streams -= 1

    async def _prefer(self, request: Choices) -> Selection:
        preferred = []
        for choice in request.containers:
            question = partial(Allocator.prefer, resource=self._resource, choice=choice)
            preferred.append(DeviceIds(await self._view.decide(question)))
        return Selection(tuple(preferred))

    async def _allocate(self, request: Selection) -> Grants:
        for container in request.containers:
            question = partial(Allocator.check, resource=self._resource, device_ids=container.ids)
            await self._view.decide(question)
            log.info("allocated", resource=self._resource, devices=container.ids)
        return Grants(tuple(self._grant(container.ids) for container in request.containers))

    async def _pre_start(self, request: DeviceIds) -> Message:
        """A refusal here is not final: the kubelet tries to start the container again."""
        uuids = cards_of(request.ids)
        await self._wait_for_deleted_pods(uuids)
        for uuid in uuids:
            if self._resource == WHOLE_CARD:
                await self._mps.stop_idle_server(uuid)
            elif not await self._mps.answers(uuid):
                raise RefusalError(f"the MPS daemon of {uuid} is down, so no cap would hold")
        return Message()

    async def _wait_for_deleted_pods(self, uuids: list[str]) -> None:
        """The scheduler gives a deleted pod's room away before the agent can tell it not to."""
        deadline = anyio.current_time() + _DELETED_POD_SECONDS
        while pods := {p for card, p in await self._view.deleted_pods.remaining() if card in uuids}:
            if anyio.current_time() > deadline:
                raise RefusalError(f"the deleted pod {min(pods)} still has processes on the card")
            await anyio.sleep(_RETRY_SECONDS)
