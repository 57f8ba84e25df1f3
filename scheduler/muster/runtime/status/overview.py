"""Counts what waits, what each queue uses and who has each GPU, without holding up scheduling.

An overview is made only when someone asks, in short turns between which the state moves on. Its
parts may be a moment apart, so it is for people and graphs, and nothing is decided from it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import anyio
from msgspec import Struct, structs

from muster.framework import NodeRow
from muster.model.gangs import GangKey
from muster.model.pods import Pod
from muster.model.resources import Resources
from muster.model.usage import Rows, UsageKey
from muster.runtime import clock
from muster.runtime.pace import Pace
from muster.runtime.status.cards import NodeUse, Tally, use_of
from muster.state.state import State
from muster.state.views import Waiter

# However many people ask, an overview is reused for this long, and gets this share of our time.
_LEAST_LIFE_SECONDS = 1.0
_MOST_OF_OUR_TIME = 0.02


class QueueUse(Struct, frozen=True):
    """Its figures include those of the queues below it."""

    name: str
    ancestors: tuple[str, ...]  # From the top down.
    used: Resources
    guarantee: Resources
    limit: Resources
    waiting: int
    waiting_since: float | None
    problem: str
    held: Resources = {}  # The part of `used` that is not bound pods'.


class Running(Struct, frozen=True, gc=False):
    """A gang's or a plain pod's place on the nodes."""

    key: GangKey
    queue: str
    pods: list[Pod]


class Overview(Struct, frozen=True):
    at: float
    leading: bool  # A standby knows no causes, so it counts only `pending_pods`.
    pending_pods: int
    waiters: list[Waiter] = []
    reasons: dict[str, int] = {}
    queues: list[QueueUse] = []  # Each before those below it.
    nodes: list[NodeUse] = []  # By name.
    gpus: Tally | None = None
    counted: Rows = {}
    running: dict[UsageKey, float] = {}
    # The rest is worked out only for the page, from the same rows as `nodes` and `gpus`.
    for_page: bool = False
    nodes_changed_at: float = 0.0
    placed: list[Running] = []
    allocated: dict[str, float] = {}  # GPUs, by queue. Other schedulers' are under "".
    held: dict[str, float] = {}
    names: dict[GangKey, str] = {}  # What a search looks in, filled in by the first that does.


class OverviewCache:
    def __init__(self, state: State) -> None:
        self._state = state
        self._taking = anyio.Lock()
        self._last: Overview | None = None
        self._good_until = 0.0
        self._uses: dict[str, tuple[NodeRow, NodeUse]] = {}  # A row is replaced, never changed.

    async def recent(self, *, for_page: bool = False) -> Overview:
        async with self._taking:
            last, leading = self._last, self._state.leading
            outdated = clock.now() >= self._good_until
            if last is None or outdated or last.leading != leading or last.for_page < for_page:
                pace = Pace()
                last = await (self._take(pace) if leading else self._stand_by(pace))
                last = self._last = await self._for_page(pace, last) if for_page else last
                life = max(_LEAST_LIFE_SECONDS, pace.spent_seconds / _MOST_OF_OUR_TIME)
                self._good_until = clock.now() + life
            return last

    async def _stand_by(self, pace: Pace) -> Overview:
        return Overview(clock.now(), False, await self._pending_pods(pace))

    async def _pending_pods(self, pace: Pace) -> int:
        pending = 0
        async for gangs in pace.batches(self._state.views.gangs()):
            pending += sum(len(gang.members.pending) for gang in gangs)
        return pending

    async def _take(self, pace: Pace) -> Overview:
        at, pending = clock.now(), await self._pending_pods(pace)
        waiters = await _listed(pace, self._state.views.waiters())
        reasons, counts = Counter[str](), Counter[str]()
        since: dict[str, float] = {}
        async for batch in pace.batches(waiters):
            reasons.update([each.reason for each in batch])
            counts.update([each.queue for each in batch])
            for each in batch:
                if each.since < since.setdefault(each.queue, each.since):
                    since[each.queue] = each.since
        queues = await self._queues(pace, counts, since)
        nodes, meter = await self._nodes(pace), self._state.views.meter
        metered = meter.totals(clock.now()), meter.running()
        return Overview(at, True, pending, waiters, reasons, queues, *nodes, *metered)

    async def _for_page(self, pace: Pace, overview: Overview) -> Overview:
        running: dict[GangKey, Running] = {}
        allocated, held = defaultdict[str, float](float), defaultdict[str, float](float)
        async for batch in pace.batches(self._uses.values()):
            for row, use in batch:
                for pod in (each for each in row.assigned if each.queue):
                    key = pod.gang_key
                    running.setdefault(key, Running(key, pod.queue, [])).pods.append(pod)
                for cards in use.cards:
                    for part in cards.parts:
                        (held if part.held else allocated)[part.queue] += cards.count * part.share
        by_queue, waiters = defaultdict[str, list[Waiter]](list), []
        for each in overview.waiters:
            by_queue[each.queue].append(each)
        for own in by_queue.values():
            waiters += await _listed(pace, self._state.views.in_order(among=own))
        last = self._last
        same_map = last and last.for_page and last.nodes == overview.nodes
        return structs.replace(
            overview,
            for_page=True,
            waiters=waiters,
            nodes_changed_at=last.nodes_changed_at if last and same_map else overview.at,
            placed=list(running.values()),
            allocated=allocated,
            held=held,
        )

    async def _queues(
        self, pace: Pace, counts: Counter[str], since: dict[str, float]
    ) -> list[QueueUse]:
        accounts = self._state.views.accounts
        tree, queues, held = accounts.tree, [], self._state.views.held()
        async for names in pace.batches(tree.queues):
            for name in names:
                below = tree.subtree(name)
                use = QueueUse(
                    name,
                    ancestors=tuple(each.key for each in reversed(tree.path(name)[1:])),
                    used=accounts.used(name),
                    guarantee=tree.guarantee(name),
                    limit=tree.queues[name].limit,
                    waiting=sum(counts[each] for each in below),
                    waiting_since=min((since[k] for k in below if k in since), default=None),
                    problem=tree.problem(name) or "",
                    held=held.get(name, {}),
                )
                queues.append(use)
        return sorted(queues, key=lambda each: (*each.ancestors, each.name))

    async def _nodes(self, pace: Pace) -> tuple[list[NodeUse], Tally]:
        uses: dict[str, tuple[NodeRow, NodeUse]] = {}
        tally = Tally()
        async for rows in pace.batches(self._state.views.rows):
            for row in rows:
                known = self._uses.pop(row.node.name, None)
                # A claim can take devices, and a window begin, without any change to the row.
                if known is None or known[0] is not row or row.node.devices or row.node.windows:
                    known = row, use_of(row, self._state.views.claimable_cards(row), clock.now())
                uses[row.node.name] = known
                tally.add(known[1])
        self._uses = uses
        return [uses[name][1] for name in sorted(uses)], tally


async def _listed(pace: Pace, waiters: Iterator[Waiter]) -> list[Waiter]:
    listed = []
    for count, waiter in enumerate(waiters):
        listed.append(waiter)
        if not count % 64:
            await pace.give_way()
    return listed
