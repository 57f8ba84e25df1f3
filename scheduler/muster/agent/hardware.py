"""The node's cards and their health, from NVML or made up. Nothing here changes a card."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol
from uuid import NAMESPACE_DNS, uuid5

import anyio
import pynvml
import structlog
from msgspec.structs import replace

from muster.kube.wire.inventory import Card
from muster.model.errors import InputError
from muster.model.gpus import DEFAULT_MOST_CLIENTS
from muster.model.profiles import MIB_PER_GB

log = structlog.get_logger()

_MIB = 2**20
_VOLTA = 7
_MOST_CLIENTS_BEFORE_VOLTA = 16
_READ_SECONDS = 30
# A program's own faults, such as a bad address, leave the card fit for the next one.
_HARMLESS_XIDS = frozenset({13, 31, 43, 45, 68, 109})


class HardwareError(Exception):
    """No card can be served. The text says why."""


class NoDriverError(HardwareError, InputError):
    """NVML has never loaded. Waiting cannot help, so the program ends."""


class Hardware(Protocol):
    async def cards(self) -> tuple[Card, ...]: ...

    def minors(self) -> dict[str, int]:
        """By UUID, the N in /dev/nvidiaN of each card that was last listed."""


class PretendHardware:
    def __init__(self, node: str, sizes_gb: Sequence[int]) -> None:
        self._cards = tuple(
            Card(
                f"GPU-{uuid5(NAMESPACE_DNS, f'{index}.{node}')}", index, "Pretend", gb * MIB_PER_GB
            )
            for index, gb in enumerate(sizes_gb)
        )

    async def cards(self) -> tuple[Card, ...]:
        return self._cards

    def minors(self) -> dict[str, int]:
        return {card.uuid: card.index for card in self._cards}


class Nvml:
    """A card that stops answering stays listed, as unhealthy. One in MIG mode is left out."""

    def __init__(self) -> None:
        self._events: Any = None
        self._known: dict[int, Card] = {}
        self._minors: dict[str, int] = {}
        self._faulted: set[str] = set()
        self._reading = threading.Lock()

    async def cards(self) -> tuple[Card, ...]:
        # A wedged driver blocks its callers for ever, so no second thread is sent after the first.
        if not self._reading.locked():
            with anyio.move_on_after(_READ_SECONDS):
                return await anyio.to_thread.run_sync(self._read, abandon_on_cancel=True)
        raise HardwareError("NVML does not answer")

    def minors(self) -> dict[str, int]:
        listed = (card.uuid for card in self._known.values())
        return {uuid: self._minors[uuid] for uuid in listed if uuid in self._minors}

    def _read(self) -> tuple[Card, ...]:
        with self._reading:
            try:
                if self._events is None:
                    _load()
                    self._events = pynvml.nvmlEventSetCreate()
                count = pynvml.nvmlDeviceGetCount()
            except pynvml.NVMLError as error:
                raise HardwareError(f"NVML cannot list the cards: {error}") from error
            self._poll_faults()
            for index in sorted({*range(count), *self._known}):
                self._refresh(index)
            if not self._known:
                raise HardwareError("NVML finds no usable card that is not in MIG mode")
            return tuple(card for _, card in sorted(self._known.items()))

    def _refresh(self, index: int) -> None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            card = None if _in_mig_mode(handle) else _describe(handle, index)
        except pynvml.NVMLError as error:
            if (known := self._known.get(index)) and known.healthy:
                log.error("a card does not answer", card=known.uuid, error=str(error))
                self._known[index] = replace(known, healthy=False)
            return
        if card is None:
            self._known.pop(index, None)
            return
        if card.uuid not in self._minors:
            with suppress(pynvml.NVMLError):  # Only CDI needs it.
                self._minors[card.uuid] = pynvml.nvmlDeviceGetMinorNumber(handle)
        if index not in self._known:
            with suppress(pynvml.NVMLError):  # Not every card reports events.
                critical = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(handle, critical, self._events)
        self._known[index] = replace(card, healthy=card.uuid not in self._faulted)

    def _poll_faults(self) -> None:
        with suppress(pynvml.NVMLError):  # A timeout is how NVML says that no event is left.
            while True:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                if event.eventData not in _HARMLESS_XIDS:
                    uuid = pynvml.nvmlDeviceGetUUID(event.device)
                    log.error("a card has faulted", card=uuid, xid=event.eventData)
                    self._faulted.add(uuid)


def _load() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoDriverError(
            f"NVML does not load: {error}. A pod that is created before NVIDIA's driver and toolkit"
            " are ready may never get them, so delete the agent's pod once they are. If the next"
            " fails too, it needs NVIDIA's runtime: set agent.runtimeClassName"
        ) from error


def _describe(handle: object, index: int) -> Card:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        reserved = memory.reserved
    except pynvml.NVMLError_FunctionNotFound:  # Older drivers do not say what they keep.
        memory, reserved = pynvml.nvmlDeviceGetMemoryInfo(handle), 0
    generation, _ = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return Card(
        pynvml.nvmlDeviceGetUUID(handle),
        index,
        pynvml.nvmlDeviceGetName(handle),
        memory_mib=memory.total // _MIB,
        reserved_mib=-(-reserved // _MIB),
        most_clients=DEFAULT_MOST_CLIENTS if generation >= _VOLTA else _MOST_CLIENTS_BEFORE_VOLTA,
        # An older card's daemon takes the flag, and then fails every client that is not root.
        multi_user=generation >= _VOLTA,
    )


def _in_mig_mode(handle: object) -> bool:
    try:
        current, _ = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError_NotSupported:
        return False
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)
