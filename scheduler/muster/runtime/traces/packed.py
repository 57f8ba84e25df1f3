"""A finished cycle as bytes, which take a quarter of the memory of its objects, or less."""

import zlib

import msgspec

from muster.runtime.traces.record import CycleRecord, clipped

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(CycleRecord).decode


class PackedCycle(msgspec.Struct, frozen=True, gc=False):
    data: bytes
    length: int  # Before any compression.
    compressed: bool = False

    def unpacked(self) -> CycleRecord:
        return _decode(zlib.decompress(self.data) if self.compressed else self.data)


def pack(cycle: CycleRecord) -> PackedCycle:
    try:
        data = _encode(cycle)
    except UnicodeEncodeError:  # A plugin's message may have a lone surrogate.
        message = clipped(cycle.message)
        data = _encode(msgspec.structs.replace(cycle, message=message, decision=None))
    if cycle.decision:  # It more than halves. The binds of a burst have none, and cost no time.
        return PackedCycle(zlib.compress(data, level=1), len(data), compressed=True)
    return PackedCycle(bytes(memoryview(data)), len(data))  # The encoder leaves room to spare.
