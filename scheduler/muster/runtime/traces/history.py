"""The recent cycles of each gang, within a fixed amount of memory.

A gang that goes over its own share loses its own oldest cycles, so retrying for ever costs the
others nothing. When the whole store is full, the gang that has been quiet longest is forgotten.
"""

from collections import OrderedDict

import msgspec

from muster.runtime.traces.record import CycleRecord, clipped

CYCLES_PER_GANG = 10
BYTES_PER_GANG = 128 * 1024
BYTES_IN_ALL = 4 * 1024 * 1024

# A cycle is seldom read again, and as bytes it takes a quarter of the memory of its objects.
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(CycleRecord).decode
_OVERHEAD_BYTES = 400  # Of a gang's entries in the tables.


class History:
    def __init__(self) -> None:
        self._cycles: OrderedDict[str, list[bytes]] = OrderedDict()  # quietest first
        self._gang_bytes: dict[str, int] = {}
        self._bytes = 0

    def add(self, cycle: CycleRecord) -> None:
        packed = _packed(cycle)
        self._add(cycle.gang, packed)
        for gang in cycle.peers:
            self._add(gang, packed)

    def recent(self, gang: str) -> list[CycleRecord]:
        return list(map(_decode, self._cycles.get(gang, ())))

    def _add(self, gang: str, packed: bytes) -> None:
        cycles = self._cycles.setdefault(gang, [])
        self._cycles.move_to_end(gang)
        cycles.append(packed)
        self._charge(gang, _size(cycles[-1]))

        # The newest cycle stays whatever its size: it is the one that people ask for.
        while len(cycles) > 1 and (
            len(cycles) > CYCLES_PER_GANG or self._gang_bytes[gang] > BYTES_PER_GANG
        ):
            self._charge(gang, -_size(cycles.pop(0)))
        while len(self._cycles) > 1 and self._bytes > BYTES_IN_ALL:
            quietest, _ = self._cycles.popitem(last=False)
            self._bytes -= self._gang_bytes.pop(quietest)

    def _charge(self, gang: str, size: int) -> None:
        self._gang_bytes[gang] = self._gang_bytes.get(gang, 0) + size
        self._bytes += size


def _packed(cycle: CycleRecord) -> bytes:
    try:
        packed = _encode(cycle)
    except UnicodeEncodeError:  # A plugin's message may have a lone surrogate.
        message = clipped(cycle.message)
        packed = _encode(msgspec.structs.replace(cycle, message=message, decision=None))
    return bytes(memoryview(packed))  # The encoder's buffer has room to spare.


def _size(packed: bytes) -> int:
    return len(packed) + _OVERHEAD_BYTES
