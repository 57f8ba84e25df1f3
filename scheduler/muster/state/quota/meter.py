"""Measures GPU time by queue, namespace and model, in whole seconds.

A pod's change is only noted. All the changes of one second are counted together when it ends.

Only a leader keeps a history. It joins its own to the stored one, and fills the time between the
two from the pods that it found running. So nothing that a standby saw is ever counted twice.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from muster.model.costs import capacity_of, gpus_by_model
from muster.model.guarantees import Levels, borrowed_shares
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.queues import QueueTree, counts_product
from muster.model.resources import GPU, GPU_PARTS, Resources, add_to
from muster.model.usage import (
    HOUR,
    MINUTE,
    OTHER,
    UNKNOWN_MODEL,
    Bucket,
    Rows,
    Usage,
    UsageHistory,
    UsageKey,
    folded,
    queue_id,
    summed,
    wait_bin,
)

MOST_SERIES = 500
_MOST_UNCOMPACTED = 8  # Buckets. A running service compacts sooner, off the event loop.


class GpuUser(NamedTuple):
    """A pod with GPUs, or a hold on some."""

    pod: Pod
    namespace: str  # A stand-in pod has none of its own.
    node_name: str
    node: Node | None
    cost: Resources
    held: bool

    @property
    def since(self) -> float:
        return max(self.pod.running_since, self.pod.created)

    def shares(self) -> list[tuple[UsageKey, int]]:
        """A device's model has spaces where a label's has dashes, but they are one row."""
        queue, namespace = self.pod.queue, self.namespace
        return [
            (UsageKey(queue, namespace, model.replace(" ", "-") or UNKNOWN_MODEL), parts)
            for model, parts in gpus_by_model(self.pod, self.node, self.cost[GPU])
        ]


class _Integral:
    __slots__ = ("_at", "_sum", "rate")

    def __init__(self) -> None:
        self._at = self._sum = self.rate = 0.0

    def read(self, now: float) -> float:
        return self._sum + self.rate * (now - self._at)

    def set(self, rate: float, now: float) -> None:
        self._sum, self._at, self.rate = self.read(now), now, rate

    def take(self, now: float) -> float:
        """In GPU-seconds, since the last time."""
        taken, self._sum, self._at = self.read(now), 0, now
        return taken / GPU_PARTS


class _Queue:
    __slots__ = ("borrowing", "costs", "used")

    def __init__(self) -> None:
        self.costs: dict[str, int] = {}  # Of its own bound pods.
        self.used = _Integral()
        self.borrowing: dict[str, _Integral] = defaultdict(_Integral)  # A share, for each model.


class _Row:
    """`borrowed` runs on its queue's `borrowing` as a clock, so other rows never concern it."""

    __slots__ = ("borrowed", "borrowing", "held", "used")

    def __init__(self, borrowing: _Integral) -> None:
        self.used, self.borrowed, self.held = _Integral(), _Integral(), _Integral()
        self.borrowing = borrowing


class Meter:
    def __init__(self, over_budget: Mapping[str, Resources]) -> None:
        self._over_budget = over_budget  # The ledger's, by queue.
        self.recalled = False  # Whether this term's history has the stored one in it.
        # All that this process has counted while it led, by queue and model. It never falls.
        self.counted: dict[UsageKey, Usage] = {}
        self._now = self._active_at = 0
        self._tree = QueueTree({})
        self._levels = Levels(self._tree)
        self._users: dict[str, GpuUser] = {}
        self._changed: dict[str, GpuUser | None] = {}  # As each was when it was last counted.
        self._changed_queues: set[str] = set()
        self._queues: dict[str, _Queue] = defaultdict(_Queue)
        self._rows: dict[UsageKey, _Row] = {}
        # These three are by node.
        self._busy: dict[str, int] = {}
        self._holds: dict[str, dict[str, GpuUser]] = defaultdict(dict)
        self._idle: dict[str, list[tuple[UsageKey, int]]] = {}
        self._closed: UsageHistory | None = None  # None on a standby.
        self._uncompacted = 0
        self._closes_at = 0
        self._open: dict[UsageKey, Usage] = {}
        self._lost: dict[UsageKey, float] = defaultdict(float)
        self._waits: dict[UsageKey, Counter[int]] = defaultdict(Counter)
        self._stored: UsageHistory | None = None  # Until a term begins.
        self._found: list[GpuUser] = []  # Running when the term began, until the store is read.

    def used_since(self, queue: str, moment: float) -> float:
        """The GPU-seconds that the bound pods of a queue and of those below it have used.

        Exact from the start of this day, week or month in UTC. A bucket that any other moment
        divides counts in proportion.
        """
        if self._closed is None:
            return 0
        names = self._tree.subtree(queue)
        live = sum(each.used.read(self._now) for each in self._metered(names)) / GPU_PARTS
        used = live * Bucket[str, float](self._closed.end, self._now, {}).share_since(moment)
        ids = [*map(queue_id, names)]
        for bucket in self._closed.queues:
            if share := bucket.share_since(moment):
                used += share * sum(bucket.rows.get(each, 0) for each in ids)
        return used

    def gpus(self, queue: str) -> float:
        """By how much `used_since` grows each second."""
        self._count_changes()
        return sum(each.used.rate for each in self._metered(self._tree.subtree(queue))) / GPU_PARTS

    def running(self) -> dict[UsageKey, float]:
        """The GPUs of bound pods. Past `MOST_SERIES`, the smallest rows are folded."""
        self._count_changes()
        rows = {key: Usage(row.used.rate) for key, row in self._rows.items() if row.used.rate}
        return {key: row.used / GPU_PARTS for key, row in folded(rows, MOST_SERIES).items()}

    def totals(self, now: float) -> Rows:
        """`counted`, brought up to now."""
        self.advance(now)
        self._collect()
        return dict(self.counted)

    def is_active_since(self, moment: float) -> bool:
        return bool(self._users or self._changed) or self._active_at >= int(moment)

    def history(self, now: float) -> UsageHistory:
        """All use up to now. Empty on a standby."""
        self.advance(now)
        # A bucket lasts an hour, unless someone is reading: a simulation should not pay for more.
        self._closes_at = self._now - self._now % MINUTE + MINUTE
        self._collect()
        return self._with_open_bucket() if self._closed else UsageHistory(self._now, self._now)

    @property
    def uncompacted(self) -> UsageHistory | None:
        """The closed buckets, if there are new ones. They never change, so any thread may read."""
        return self._closed if self._uncompacted else None

    def replace_closed(self, old: UsageHistory, compacted: UsageHistory) -> None:
        if self._closed is old:
            self._closed, self._uncompacted = compacted, 0

    def advance(self, now: float) -> None:
        if now < self._now + 1:
            return
        self._count_changes()
        second = int(now)
        while second >= self._closes_at:
            self._now, hour = self._closes_at, second - second % HOUR
            self._closes_at = hour if hour > self._now else hour + HOUR
            self._close()
        self._now = second

    def put_queues(self, tree: QueueTree, levels: Levels) -> None:
        self._tree, self._levels = tree, levels
        self._changed_queues.update(self._queues)

    def put(self, user: GpuUser) -> None:
        uid = user.pod.uid
        self._changed.setdefault(uid, self._users.get(uid))
        self._users[uid] = user

    def note_bound(self, pod: Pod) -> None:
        if (user := self._users.get(pod.uid)) and user.held:
            self.put(GpuUser(pod, user.namespace, user.node_name, user.node, user.cost, False))

    def remove(self, uid: str) -> None:
        if user := self._users.pop(uid, None):
            self._changed.setdefault(uid, user)

    def note_start(self, uid: str, waited_seconds: float) -> bool:
        """A gang or a lone pod starts with this pod. Returns False if that has no GPU."""
        if user := self._users.get(uid):
            self._waits[user.shares()[0][0]][wait_bin(waited_seconds)] += 1
        return user is not None

    def note_evicted(self, uid: str, ran_seconds: float) -> None:
        for key, parts in self._users[uid].shares() if uid in self._users else ():
            self._lost[key] += ran_seconds * parts / GPU_PARTS

    def change_leadership(self, *, leading: bool) -> None:
        self._close()
        self._closed = None
        stored, self._stored, self.recalled, self._found = self._stored, None, False, []
        if leading:
            self._closed = UsageHistory(self._now, self._now)
            self._found = [each for each in self._users.values() if not each.held]
            if stored:
                self.recall(stored)

    def recall(self, stored: UsageHistory) -> None:
        """Take in what earlier leaders stored: once in each term, or just before it begins."""
        if self._closed is None:
            self._stored = stored
        elif not self.recalled:
            gap = self._replay(stored.end, self._closed.start)
            self._closed = stored.then(gap).then(self._closed)
            self._uncompacted += 1
            self.recalled, self._found = True, []

    def _replay(self, start: int, end: int) -> UsageHistory:
        """What the pods that were found running used while no leader counted."""
        if start >= end:
            return UsageHistory(end, end)
        meter = Meter(self._over_budget)
        meter.put_queues(self._tree, self._levels)
        meter.advance(start)
        meter.change_leadership(leading=True)
        for user in sorted(self._found, key=lambda each: each.since):
            meter.advance(min(user.since, end))
            meter.put(user)
        return meter.history(end)

    def _metered(self, names: Iterable[str]) -> Iterable[_Queue]:
        return filter(None, map(self._queues.get, names))

    def _count_changes(self) -> None:
        nodes = set()
        for uid, old in self._changed.items():
            for user, sign in ((old, -1), (self._users.get(uid), 1)):
                if user:
                    self._count(user, sign)
                    nodes.add(user.node_name)
        self._active_at = self._now if self._changed else self._active_at
        self._changed.clear()
        for name in nodes:
            if name in self._holds:
                self._count_idle(name)
        for name in self._changed_queues:
            queue = self._queues[name]
            queue.used.set(queue.costs.get(GPU, 0), self._now)
            guarantee, over = self._levels.of(name)[0].guarantee, self._over_budget.get(name, {})
            shares = borrowed_shares(self._tree, guarantee, queue.costs, over)
            for model, borrowing in queue.borrowing.items():
                borrowing.set(_share_of(model, shares), self._now)
        self._changed_queues.clear()

    def _count(self, user: GpuUser, sign: int) -> None:
        if user.held:
            if sign > 0:
                self._holds[user.node_name][user.pod.uid] = user
            else:
                del self._holds[user.node_name][user.pod.uid]
            return
        add_to(self._busy, {user.node_name: user.cost[GPU]}, sign)
        if queue := user.pod.queue:  # Another scheduler's pod only keeps a hold from being idle.
            self._changed_queues.add(queue)
            add_to(self._queues[queue].costs, user.cost, sign)
            for key, parts in user.shares():
                row = self._row(key)
                row.used.set(row.used.rate + sign * parts, self._now)
                row.borrowed.set(row.used.rate, row.borrowing.read(self._now))

    def _count_idle(self, node_name: str) -> None:
        """A hold may wait for pods that still run in its place. Only the rest of it is idle."""
        idle, taken = [], self._busy.get(node_name, 0)
        users = self._holds[node_name].values()
        node = next((each.node for each in users), None)
        offered = capacity_of(node)[GPU] if node else 0
        for user in users:
            for key, parts in user.shares():
                idle.append((key, min(parts, max(offered - taken, 0))))
                taken += parts
        for shares, sign in ((self._idle.pop(node_name, ()), -1), (idle, 1)):
            for key, parts in shares:
                held = self._row(key).held
                held.set(held.rate + sign * parts, self._now)
        if idle:
            self._idle[node_name] = idle
        else:
            del self._holds[node_name]

    def _row(self, key: UsageKey) -> _Row:
        if key not in self._rows:
            self._rows[key] = _Row(self._queues[key.queue].borrowing[key.model])
        return self._rows[key]

    def _collect(self) -> None:
        """Move all that the rows have measured into the open bucket."""
        now = self._now
        rows = [(key, Usage(lost=lost)) for key, lost in self._lost.items()]
        rows += [(key, Usage(waits=dict(waits))) for key, waits in self._waits.items()]
        self._lost.clear()
        self._waits.clear()
        for key, row in self._rows.items():
            used, held = row.used.take(now), row.held.take(now)
            if used or held:
                rows.append((key, Usage(used, row.borrowed.take(row.borrowing.read(now)), 0, held)))
        self._open = summed((*self._open.items(), *rows))
        for key, usage in rows if self._closed else ():
            series = UsageKey(key.queue, OTHER, key.model)
            if series not in self.counted and len(self.counted) >= MOST_SERIES:
                series = UsageKey(OTHER, OTHER, OTHER)
            self.counted[series] = self.counted.get(series, Usage()) + usage

    def _with_open_bucket(self) -> UsageHistory:
        assert self._closed is not None
        start, now = self._closed.end, self._now
        sums = summed((queue_id(k.queue), row.used) for k, row in self._open.items() if row.used)
        buckets = [Bucket(start, now, self._open)] if self._open else []
        queues = [Bucket(start, now, sums)] if sums else []
        return self._closed.then(UsageHistory(start, now, buckets, queues))

    def _close(self) -> None:
        self._count_changes()
        self._collect()
        if self._closed:
            self._closed = self._with_open_bucket()
            self._uncompacted += 1
            if self._uncompacted > _MOST_UNCOMPACTED:
                self.replace_closed(self._closed, self._closed.compact())
        self._open = {}
        self._rows = {key: row for key, row in self._rows.items() if row.used.rate or row.held.rate}
        self._queues = defaultdict(_Queue, {k.queue: self._queues[k.queue] for k in self._rows})
        for queue in self._queues.values():
            queue.used.take(self._now)


def _share_of(model: str, shares: Mapping[str, float]) -> float:
    named = (share for resource, share in shares.items() if counts_product(resource, model))
    return next(named, shares.get(GPU, 0))
