"""The keyed tables where effects wait for I/O tasks, so that the actor never waits for I/O."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import TypeAlias

import anyio

from muster.kube.writes import Note
from muster.runtime import clock
from muster.state.effects import BindPod, MarkJob, ReleasePod, ReportPod, ReportProgress, RunStep

Background: TypeAlias = ReleasePod | MarkJob | ReportProgress | ReportPod | Note

# Events are a courtesy: past this many, the oldest are dropped.
_MOST_NOTES = 50_000


class Doorbell:
    """Wakes as many idle tasks as there is work for."""

    def __init__(self) -> None:
        self._waiting: dict[anyio.Event, None] = {}

    async def wait(self) -> None:
        event = anyio.Event()
        self._waiting[event] = None
        try:
            await event.wait()
        finally:
            self._waiting.pop(event, None)

    def ring(self, times: int = 1) -> None:
        for _ in range(min(times, len(self._waiting))):
            self._waiting.popitem()[0].set()


class _Table:
    """Effects that wait a moment, in which a newer one with the same key takes their place."""

    def __init__(self, delay_seconds: float) -> None:
        self._delay_seconds = delay_seconds
        self.entries: OrderedDict[Hashable, tuple[float, Background]] = OrderedDict()

    @property
    def next_due(self) -> float | None:
        return next((due for due, _ in self.entries.values()), None)

    def put(self, key: Hashable, effect: Background, *, is_newest: bool) -> None:
        if key not in self.entries:
            self.entries[key] = clock.now() + self._delay_seconds, effect
        elif is_newest:
            self.entries[key] = self.entries[key][0], effect


class Outbox:
    def __init__(self) -> None:
        self.urgent: deque[BindPod | RunStep] = deque()
        self.urgent_in_flight = 0
        self.workers = Doorbell()
        self.reporters = Doorbell()
        self._releases = _Table(0)
        self._jobs = _Table(0)
        self._groups = _Table(0.1)
        # Most gangs that wait for members are complete within this time, and cost no write.
        self._pods = _Table(0.5)
        self._tables = (self._releases, self._jobs, self._groups, self._pods)
        self._notes: deque[Note] = deque(maxlen=_MOST_NOTES)

    @property
    def binding(self) -> bool:
        return bool(self.urgent or self.urgent_in_flight)

    @property
    def next_due(self) -> float | None:
        """When the next background write may be made."""
        times = [due for table in self._tables if (due := table.next_due) is not None]
        return 0.0 if self._notes else min(times, default=None)

    def put_urgent(self, effect: BindPod | RunStep) -> None:
        self.urgent.append(effect)
        self.workers.ring()

    def put_background(self, effect: Background, *, is_newest: bool = True) -> None:
        """An effect that is put back for another try is not the newest of its key."""
        match effect:
            case Note():
                self._notes.append(effect)
            case ReportPod(uid):
                self._pods.put(uid, effect, is_newest=is_newest)
            case ReportProgress(group):
                self._groups.put(group.key, effect, is_newest=is_newest)
            case MarkJob(job):
                self._jobs.put(job.uid, effect, is_newest=is_newest)
            case ReleasePod(pod):
                self._releases.put(pod.uid, effect, is_newest=is_newest)
        self.reporters.ring()

    def take_background(self) -> Background | None:
        now = clock.now()
        for table in self._tables:
            if (due := table.next_due) is not None and due <= now:
                return table.entries.popitem(last=False)[1][1]
        return self._notes.popleft() if self._notes else None

    def clear(self) -> None:
        self.urgent.clear()
        for table in self._tables:
            table.entries.clear()
