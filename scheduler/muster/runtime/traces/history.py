"""The recent cycles of each gang, within a fixed amount of memory.

A gang that goes over its own share loses its own oldest cycles, so retrying for ever costs the
others nothing. When the whole store is full, the gang that has been quiet longest is forgotten.
"""

from collections import OrderedDict

from muster.runtime.traces.record import CycleRecord

CYCLES_PER_GANG = 10
BYTES_PER_GANG = 512 * 1024
BYTES_IN_ALL = 16 * 1024 * 1024


class History:
    def __init__(self) -> None:
        self._cycles: OrderedDict[str, list[CycleRecord]] = OrderedDict()  # quietest first
        self._gang_bytes: dict[str, int] = {}
        self._bytes = 0

    def add(self, cycle: CycleRecord) -> None:
        gang = cycle.gang
        cycles = self._cycles.setdefault(gang, [])
        self._cycles.move_to_end(gang)
        cycles.append(cycle)
        self._charge(gang, _size(cycle))

        # The newest cycle stays whatever its size: it is the one that people ask for.
        while len(cycles) > 1 and (
            len(cycles) > CYCLES_PER_GANG or self._gang_bytes[gang] > BYTES_PER_GANG
        ):
            self._charge(gang, -_size(cycles.pop(0)))
        while len(self._cycles) > 1 and self._bytes > BYTES_IN_ALL:
            quietest, _ = self._cycles.popitem(last=False)
            self._bytes -= self._gang_bytes.pop(quietest)

    def recent(self, gang: str) -> list[CycleRecord]:
        return list(self._cycles.get(gang, ()))

    def _charge(self, gang: str, size: int) -> None:
        self._gang_bytes[gang] = self._gang_bytes.get(gang, 0) + size
        self._bytes += size


def _size(cycle: CycleRecord) -> int:
    """Roughly the bytes that a record keeps alive. Counting them exactly would cost too much."""
    parts = 150 * len(cycle.stages) + 450 * len(cycle.binds) + 250 * len(cycle.links)
    return 1000 + parts + len(cycle.message)
