"""The recent cycles of each gang, within a fixed amount of memory.

A gang that goes over its own share loses its own oldest cycles, so retrying for ever costs the
others nothing. When the whole store is full, the gang that has been quiet longest is forgotten.
"""

from collections import OrderedDict

from muster.runtime.traces.packed import PackedCycle
from muster.runtime.traces.record import CycleRecord

CYCLES_PER_GANG = 10
BYTES_PER_GANG = 128 * 1024
BYTES_IN_ALL = 4 * 1024 * 1024
_OVERHEAD_BYTES = 480  # Of a gang's entries in the tables.


class History:
    def __init__(self) -> None:
        self._cycles: OrderedDict[str, list[PackedCycle]] = OrderedDict()  # quietest first
        self._gang_bytes: dict[str, int] = {}
        self._bytes = 0

    def add(self, cycle: CycleRecord, packed: PackedCycle) -> None:
        self._add(cycle.gang, packed)
        for gang in cycle.peers:
            self._add(gang, packed)

    def recent(self, gang: str) -> list[CycleRecord]:
        return [each.unpacked() for each in self._cycles.get(gang, ())]

    def _add(self, gang: str, packed: PackedCycle) -> None:
        cycles = self._cycles.setdefault(gang, [])
        self._cycles.move_to_end(gang)
        cycles.append(packed)
        self._charge(gang, _size(packed))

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


def _size(packed: PackedCycle) -> int:
    """A cycle counts by its full length, so how much is kept does not depend on what it says."""
    return packed.length + _OVERHEAD_BYTES
