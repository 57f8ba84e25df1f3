"""The recent cycles of each gang, within a fixed amount of memory.

A gang that goes over its own share loses its own oldest cycles, so retrying for ever costs the
others nothing. When the whole store is full, the gang that has been quiet longest is forgotten.
"""

import zlib
from collections import OrderedDict

import msgspec

from muster.runtime.traces.record import CycleRecord, clipped

CYCLES_PER_GANG = 10
BYTES_PER_GANG = 128 * 1024
BYTES_IN_ALL = 4 * 1024 * 1024

# A cycle is seldom read again, and as bytes it takes a quarter of the memory of its objects.
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(CycleRecord).decode
_OVERHEAD_BYTES = 480  # Of a gang's entries in the tables.


class _Packed(msgspec.Struct, frozen=True, gc=False):
    """A cycle counts by its full length, so how much is kept does not depend on what it says."""

    data: bytes
    length: int
    compressed: bool = False

    @property
    def size(self) -> int:
        return self.length + _OVERHEAD_BYTES

    def unpacked(self) -> CycleRecord:
        return _decode(zlib.decompress(self.data) if self.compressed else self.data)


class History:
    def __init__(self) -> None:
        self._cycles: OrderedDict[str, list[_Packed]] = OrderedDict()  # quietest first
        self._gang_bytes: dict[str, int] = {}
        self._bytes = 0

    def add(self, cycle: CycleRecord) -> None:
        packed = _packed(cycle)
        self._add(cycle.gang, packed)
        for gang in cycle.peers:
            self._add(gang, packed)

    def recent(self, gang: str) -> list[CycleRecord]:
        return [each.unpacked() for each in self._cycles.get(gang, ())]

    def _add(self, gang: str, packed: _Packed) -> None:
        cycles = self._cycles.setdefault(gang, [])
        self._cycles.move_to_end(gang)
        cycles.append(packed)
        self._charge(gang, packed.size)

        # The newest cycle stays whatever its size: it is the one that people ask for.
        while len(cycles) > 1 and (
            len(cycles) > CYCLES_PER_GANG or self._gang_bytes[gang] > BYTES_PER_GANG
        ):
            self._charge(gang, -cycles.pop(0).size)
        while len(self._cycles) > 1 and self._bytes > BYTES_IN_ALL:
            quietest, _ = self._cycles.popitem(last=False)
            self._bytes -= self._gang_bytes.pop(quietest)

    def _charge(self, gang: str, size: int) -> None:
        self._gang_bytes[gang] = self._gang_bytes.get(gang, 0) + size
        self._bytes += size


def _packed(cycle: CycleRecord) -> _Packed:
    try:
        packed = _encode(cycle)
    except UnicodeEncodeError:  # A plugin's message may have a lone surrogate.
        message = clipped(cycle.message)
        packed = _encode(msgspec.structs.replace(cycle, message=message, decision=None))
    if cycle.decision:  # It more than halves. The binds of a burst have none, and cost no time.
        return _Packed(zlib.compress(packed, level=1), len(packed), compressed=True)
    return _Packed(bytes(memoryview(packed)), len(packed))  # The encoder leaves room to spare.
