"""The keyed tables where effects wait for I/O tasks, so that the actor never waits for I/O."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

import anyio

from muster.kube.writes import Note
from muster.model.pods import Pod
from muster.runtime import clock
from muster.state.effects import BindPod, DeletePod, MarkJob, ReportPod, ReportProgress, RunStep

Background: TypeAlias = DeletePod | MarkJob | ReportProgress | ReportPod | Note

# Events are a courtesy: past this many, the namespace with the most loses its oldest.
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


class _Lane:
    """One namespace's writes that are due: the keys of each table's, and last its Events."""

    def __init__(self, tables: Iterable["_Table"]) -> None:
        self.keys: dict[_Table, deque[Hashable]] = {table: deque() for table in tables}
        self.notes: deque[Note] = deque()


class _Table:
    """Effects that wait a moment, in which a newer one with the same key takes their place."""

    def __init__(self, delay_seconds: float) -> None:
        self._delay_seconds = delay_seconds
        self.effects: dict[Hashable, Background] = {}
        self.not_due: deque[tuple[float, str, Hashable]] = deque()  # When, whose, and the key.

    def put(self, namespace: str, key: Hashable, effect: Background, *, is_newest: bool) -> None:
        if key not in self.effects:
            self.not_due.append((clock.now() + self._delay_seconds, namespace, key))
        elif not is_newest:
            return
        self.effects[key] = effect


class Outbox:
    """Namespaces take turns at background writes, so that none waits behind another's backlog."""

    def __init__(self, pods: Mapping[str, Pod]) -> None:
        """`pods` is a live view, by UID."""
        self.urgent: deque[BindPod | RunStep] = deque()
        self.urgent_in_flight = 0
        self.workers = Doorbell()
        self.reporters = Doorbell()
        self._known_pods = pods
        self._releases = _Table(0)
        self._jobs = _Table(0)
        self._groups = _Table(0.1)
        # Most gangs that wait for members are complete within this time, and cost no write.
        self._pods = _Table(0.5)
        self._tables = (self._releases, self._jobs, self._groups, self._pods)
        self._lanes: OrderedDict[str, _Lane] = OrderedDict()  # In the order of their turns.
        self._note_count = 0

    @property
    def binding(self) -> bool:
        return bool(self.urgent or self.urgent_in_flight)

    @property
    def next_due(self) -> float | None:
        """When the next background write may be made."""
        if self._lanes:
            return 0.0
        return min((table.not_due[0][0] for table in self._tables if table.not_due), default=None)

    def put_urgent(self, effect: BindPod | RunStep) -> None:
        self.urgent.append(effect)
        self.workers.ring()

    def put_background(self, effect: Background, *, is_newest: bool = True) -> None:
        """An effect that is put back for another try is not the newest of its key."""
        match effect:
            case Note():
                self._put_note(effect)
            case ReportPod(uid) if pod := self._known_pods.get(uid):
                self._pods.put(pod.namespace, uid, effect, is_newest=is_newest)
            case ReportProgress(group):
                self._groups.put(group.key.namespace, group.key, effect, is_newest=is_newest)
            case MarkJob(job):
                self._jobs.put(job.key.partition("/")[0], job.uid, effect, is_newest=is_newest)
            case DeletePod(victim):
                self._releases.put(victim.namespace, victim.uid, effect, is_newest=is_newest)
        self.reporters.ring()

    def take_background(self) -> Background | None:
        now, releases = clock.now(), self._releases
        if releases.not_due:  # These free room for others, so they wait for no turn.
            return releases.effects.pop(releases.not_due.popleft()[2])
        for table in self._tables:
            while table.not_due and table.not_due[0][0] <= now:
                _, namespace, key = table.not_due.popleft()
                self._lane(namespace).keys[table].append(key)
        while self._lanes:
            namespace, lane = next(iter(self._lanes.items()))
            self._lanes.move_to_end(namespace)
            for table, keys in lane.keys.items():
                if keys:
                    return table.effects.pop(keys.popleft())
            if lane.notes:
                self._note_count -= 1
                return lane.notes.popleft()
            del self._lanes[namespace]
        return None

    def clear(self) -> None:
        self.urgent.clear()
        for table in self._tables:
            table.effects.clear()
            table.not_due.clear()
            for lane in self._lanes.values():
                lane.keys[table].clear()

    def _put_note(self, note: Note) -> None:
        self._lane(note.namespace).notes.append(note)
        if self._note_count < _MOST_NOTES:
            self._note_count += 1
        else:
            max((lane.notes for lane in self._lanes.values()), key=len).popleft()

    def _lane(self, namespace: str) -> _Lane:
        if namespace not in self._lanes:
            self._lanes[namespace] = _Lane(self._tables)
        return self._lanes[namespace]
