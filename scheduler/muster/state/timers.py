"""When each gang must next be reviewed, even if nothing happens to it."""

from sortedcontainers import SortedList

from muster.model.gangs import GangKey


class Timers:
    def __init__(self) -> None:
        self._times: dict[GangKey, float] = {}
        self._order: SortedList[tuple[float, GangKey]] = SortedList()

    @property
    def earliest(self) -> float | None:
        return self._order[0][0] if self._order else None

    def set(self, key: GangKey, when: float | None) -> None:
        if key in self._times:
            self._order.remove((self._times.pop(key), key))
        if when is not None:
            self._times[key] = when
            self._order.add((when, key))

    def take_due(self, now: float) -> list[GangKey]:
        due = []
        while self._order and self._order[0][0] <= now:
            due.append(self._order[0][1])
            self.set(due[-1], None)
        return due
