"""Keeps the kubelet's devices and the node's inventory in step with the cards and the pods.

The agent remembers nothing. After a restart it reads NVML, the API server and the kubelet again.
"""

import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
import structlog
from msgspec.structs import replace

from muster.agent import cdi
from muster.agent.devices import devices_of
from muster.agent.hardware import Hardware, HardwareError, NoDriverError
from muster.agent.kubelet import Kubelet
from muster.agent.mps import Mps
from muster.agent.plugin import DevicePlugin
from muster.agent.strategy import DeviceListStrategy
from muster.agent.view import NodeView
from muster.kube.client import MERGE_PATCH, Client, KubeError
from muster.kube.credentials import load_credentials
from muster.kube.wire.inventory import INVENTORY, Card, Inventory
from muster.logs import configure_logging
from muster.model.errors import InputError
from muster.model.resources import GPU as WHOLE_CARD

log = structlog.get_logger()

_INVENTORY_VERSION = 1
_INSPECTION_SECONDS = 2.0
# Nothing announces that the kubelet has restarted, or that NVIDIA's device plugin has started.
_POLL_SECONDS = 0.5
_FINAL_WRITE_SECONDS = 10
_CONNECTIONS = 6


def run_until_signalled(work: Callable[[], Coroutine[None, None, None]]) -> None:
    async def supervise() -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(work)
                await anext(signals)
                tasks.cancel_scope.cancel()

    configure_logging()
    try:
        anyio.run(supervise)
    except ExceptionGroup as errors:  # Before Python 3.11.4, `except*` would wrap the error again.
        first, others = errors.split(InputError)
        if first is None or others:
            raise
        raise _innermost(first) from None


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def serve(
    node: str,
    kubeconfig: Path | None,
    kubelet: Kubelet,
    hardware: Hardware,
    mps: Mps,
    strategy: DeviceListStrategy = DeviceListStrategy.ENVVAR,
) -> None:
    credentials = await load_credentials(kubeconfig)
    async with kubelet.sole_agent(), Client(credentials, connections=_CONNECTIONS) as client:
        await _Agent(node, client, kubelet, hardware, mps, strategy).run()


class _Agent:
    def __init__(
        self,
        node: str,
        client: Client,
        kubelet: Kubelet,
        hardware: Hardware,
        mps: Mps,
        strategy: DeviceListStrategy,
    ) -> None:
        self._node = node
        self._client = client
        self._kubelet = kubelet
        self._hardware = hardware
        self._mps = mps
        self._strategy = strategy
        self._cdi_spec = cdi.CdiSpec(cdi.HOST_FOLDER) if strategy.uses_cdi else None
        self._view = NodeView(node, client, kubelet)
        self._plugins: dict[str, DevicePlugin] = {}
        self._hardware_problem = ""

    async def run(self) -> None:
        await self._inspect()
        try:
            async with anyio.create_task_group() as tasks:
                for watch in self._view.watches:
                    tasks.start_soon(watch.run)
                for watch in self._view.watches:
                    await watch.synced.wait()
                if self._view.node is None:
                    log.warning("the API server knows no node of this name", node=self._node)
                # Separate tasks, so that a slow API server or card never delays a registration.
                tasks.start_soon(self._keep_inspecting)
                tasks.start_soon(self._keep_publishing)
                await self._keep_offering()
        finally:
            with anyio.CancelScope(shield=True):
                await self._withdraw()

    def _problem(self) -> str:
        if socket := self._kubelet.nvidia_plugin():
            return f"NVIDIA's device plugin still runs here, at {socket}, so the agent stands aside"
        return self._hardware_problem

    async def _keep_inspecting(self) -> None:
        while True:
            await anyio.sleep(_INSPECTION_SECONDS)
            await self._inspect()

    async def _inspect(self) -> None:
        try:
            cards = await self._deliverable_cards()
        except NoDriverError as error:
            # The last pod's inventory would go on showing cards, and no cause.
            with suppress(KubeError), anyio.move_on_after(_FINAL_WRITE_SECONDS):
                await self._write(Inventory((), _INVENTORY_VERSION, str(error)))
            raise
        except HardwareError as error:
            self._hardware_problem = str(error)
            return
        probed: dict[str, Card] = {}

        async def probe(card: Card) -> None:
            answers = await self._mps.answers(card.uuid)
            multi_user = card.multi_user and self._mps.is_multi_user(card.uuid)
            probed[card.uuid] = replace(card, mps=answers, multi_user=multi_user)

        async with anyio.create_task_group() as probes:
            for card in cards:
                probes.start_soon(probe, card)
        self._view.cards = tuple(probed[card.uuid] for card in cards)
        self._hardware_problem = ""

    async def _deliverable_cards(self) -> tuple[Card, ...]:
        """Under CDI, a card is in the spec before the kubelet hears of it, or it is unhealthy."""
        cards = await self._hardware.cards()
        if self._cdi_spec is None:
            return cards
        named = await anyio.to_thread.run_sync(self._cdi_spec.write, self._hardware.minors())
        return tuple(card if card.uuid in named else replace(card, healthy=False) for card in cards)

    async def _keep_offering(self) -> None:
        while True:
            self._view.changed = anyio.Event()
            await (self._withdraw() if self._problem() else self._offer())
            with anyio.move_on_after(_POLL_SECONDS):
                await self._view.changed.wait()

    async def _offer(self) -> None:
        # A size is never dropped: the scheduler may have seen it, and be binding a pod just now.
        for resource in sorted({WHOLE_CARD, *self._view.resources(), *self._plugins}):
            devices = devices_of(resource, self._view.cards)
            if devices and resource not in self._plugins:
                self._plugins[resource] = DevicePlugin(
                    resource, self._kubelet, self._view, self._mps, self._strategy
                )
            if resource in self._plugins:
                await self._plugins[resource].offer(devices)

    async def _withdraw(self) -> None:
        for plugin in self._plugins.values():
            await plugin.stop()

    async def _keep_publishing(self) -> None:
        while True:
            try:
                await self._publish(await self._inventory())
            except KubeError as error:
                log.warning("cannot publish the inventory", error=str(error))
                await anyio.sleep(_INSPECTION_SECONDS)
            await anyio.sleep(_POLL_SECONDS)

    async def _inventory(self) -> Inventory:
        if problem := self._problem():
            return Inventory((), _INVENTORY_VERSION, problem)
        strays = sorted(await self._view.strays() | await self._view.deleted_pods.remaining())
        cards = tuple(
            replace(card, strays=tuple(pod for uuid, pod in strays if uuid == card.uuid))
            for card in self._view.cards
        )
        return Inventory(cards, _INVENTORY_VERSION)

    async def _publish(self, inventory: Inventory) -> None:
        node, text = self._view.node, msgspec.json.encode(inventory).decode()
        if node is not None and node.annotations.get(INVENTORY) != text:
            await self._write(inventory)

    async def _write(self, inventory: Inventory) -> None:
        patch = {"metadata": {"annotations": {INVENTORY: msgspec.json.encode(inventory).decode()}}}
        path = f"/api/v1/nodes/{self._node}"
        await self._client.request("PATCH", path, patch, content_type=MERGE_PATCH)
        if inventory.problem:
            log.error("serving no cards", why=inventory.problem)
        else:
            log.info("published the inventory", cards=len(inventory.cards))
