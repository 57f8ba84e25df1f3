"""Shows on each Queue its use, what waits, and any warnings. Only a change is written."""

import time
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus

import anyio
import structlog
from msgspec import UNSET, structs

from muster.framework import Accounts
from muster.kube import kinds
from muster.kube.client import Client, KubeError
from muster.kube.reading import EVERYWHERE, collection_path
from muster.kube.wire.queues import BudgetStatus, QueueStatus, ShownQueue, write_quota
from muster.model.budgets import Budget
from muster.model.catalog import KindAccess
from muster.model.guarantees import borrowed
from muster.model.queue_warnings import idle_front, queue_warnings
from muster.model.queues import Front
from muster.model.resources import total
from muster.model.usage import HOUR, MINUTE
from muster.state.state import State

log = structlog.get_logger()

_JSON_PATCH = "application/json-patch+json"
_PERIOD_SECONDS = 1.0
_RETRY_SECONDS = 10.0
# Counting what waits takes a pass over the gangs, which gets at most this share of our time.
_MOST_OF_OUR_TIME = 0.005


class QueueStatusWriter:
    def __init__(self, state: State, client: Client, queues: Mapping[str, ShownQueue]) -> None:
        self._state = state
        self._client = client
        self._queues = queues
        # By UID. This counts above what the watch shows, or two installations would overwrite
        # each other for ever.
        self._written: dict[str, QueueStatus | None] = {}
        self._warnings: dict[str, list[str]] = {}
        self._warned_of: object = None  # All that gave those warnings.
        self._idle_fronts: dict[str, Front] = {}  # Those that name nothing that waits.
        self._budgets: dict[str, tuple[object, BudgetStatus]] = {}  # With all that gave each.

    async def run(self) -> None:
        shown_at, pause = None, _PERIOD_SECONDS
        while True:
            await anyio.sleep(pause)
            pause, version = _PERIOD_SECONDS, self._version()
            if not (self._state.leading and self._queues):
                shown_at, self._written = None, {}
            elif shown_at != version:
                shown_at, began = version, time.process_time()
                changes = self._changes()
                pause = max(pause, (time.process_time() - began) / _MOST_OF_OUR_TIME)
                if not await self._write_all(changes):
                    shown_at, pause = None, max(pause, _RETRY_SECONDS)

    def _version(self) -> object:
        views = self._state.views
        minute = bool(views.accounts.tree.budgets) and time.time() // MINUTE  # They run down.
        return self._state.revision, views.usage_revision, views.accounts.spent, minute

    def _changes(self) -> list[tuple[ShownQueue, QueueStatus]]:
        views = self._state.views
        known, waiting = views.accounts.tree.queues, Counter[str]()
        self._idle_fronts = dict(views.accounts.tree.fronts)
        for waiter in views.waiters():
            waiting[waiter.queue] += 1
            if waiter.queue in self._idle_fronts and views.is_at_front(waiter):
                del self._idle_fronts[waiter.queue]
        queues = [each for name, each in list(self._queues.items()) if name in known]
        self._written = {each.uid: self._written.get(each.uid, each.status) for each in queues}
        access = dict(views.catalog.of(KindAccess))
        inputs = views.accounts.tree, [row.node for row in views.rows], access
        if inputs != self._warned_of:
            self._warned_of, self._warnings = inputs, queue_warnings(*inputs)
        budgets = views.accounts.tree.budgets
        self._budgets = {name: self._budget(name, each) for name, each in budgets.items()}
        wanted = ((each, self._status(each.queue.key, waiting)) for each in queues)
        return [(each, status) for each, status in wanted if status != self._written[each.uid]]

    def _status(self, name: str, waiting: Counter[str]) -> QueueStatus:
        status = status_of(self._state.views.accounts, name, waiting)
        warnings = self._warnings.get(name, [])
        if front := self._idle_fronts.get(name):
            warnings = [*warnings, idle_front(front)]
        budget = self._budgets[name][1] if name in self._budgets else UNSET
        return structs.replace(status, warnings=warnings or UNSET, budget=budget)

    def _budget(self, name: str, budget: Budget) -> tuple[object, BudgetStatus]:
        """The figures move all the time, so alone they are written only once a minute."""
        views, now = self._state.views, time.time()
        start, end = budget.span(now)
        own = (each for each in views.accounts.spent.get(name, ()) if each.queue == name)
        since = next((each.since for each in own if now < each.until), None)
        inputs = budget.gpu_hours, start, end, since, views.meter.recalled, now // MINUTE
        if name in self._budgets and self._budgets[name][0] == inputs:
            return self._budgets[name]
        views.meter.advance(now)
        spent = round(views.meter.used_since(name, start) / HOUR, 3)
        spent = spent if since is None else max(spent, budget.gpu_hours)
        times = (datetime.fromtimestamp(each, UTC) for each in (start, end, since) if each)
        return inputs, BudgetStatus(spent, max(round(budget.gpu_hours - spent, 3), 0), *times)

    async def _write_all(self, changes: list[tuple[ShownQueue, QueueStatus]]) -> bool:
        collection = collection_path(kinds.QUEUE, EVERYWHERE)
        failures: dict[str, KubeError] = {}
        for shown, status in changes:
            if not self._client.may_write():
                return False
            path = f"{collection}/{shown.queue.key}/status"
            patch = [{"op": "add", "path": "/status", "value": status}]
            try:
                await self._client.request("PATCH", path, patch, content_type=_JSON_PATCH)
                self._written[shown.uid] = status
            except KubeError as error:
                self._written[shown.uid] = None  # It may have landed.
                if error.status != HTTPStatus.NOT_FOUND:
                    failures[shown.queue.key] = error
        if failures:
            first = next(iter(failures.values()))
            log.warning("cannot write Queue status", queues=len(failures), error=str(first))
        return not failures


def status_of(accounts: Accounts, name: str, waiting: Counter[str]) -> QueueStatus:
    tree, used = accounts.tree, accounts.used(name)
    over = total(accounts.over_budget_use.get(each, {}) for each in tree.subtree(name))
    return QueueStatus(
        used=write_quota(used),
        borrowed=write_quota(borrowed(tree, tree.guarantee(name), used, over)),
        waiting=sum(waiting[each] for each in tree.subtree(name)),
        problem=tree.problem(name) or "",
    )
