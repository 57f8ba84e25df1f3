"""The state as its drivers see it: the service, the simulator and the property tests.

A driver applies events, calls `settle` for their effects, and runs cycles between `open_attempt`
and `close_attempt`. It applies nothing while an attempt is open. Time is always an argument.
"""

from collections.abc import Iterable, Mapping
from typing import assert_never

from muster.framework import Framework, Plan, Refusal
from muster.model.catalog import Job
from muster.model.causes import Cause
from muster.model.gangs import Dialect, GangKey
from muster.model.pods import Pod
from muster.state import attempts, commit, events, intake, launches
from muster.state.admission import ROOM_IN_QUEUE
from muster.state.attempts import Attempt
from muster.state.books import Books
from muster.state.dequeue import dequeue
from muster.state.effects import Effect
from muster.state.gang import Launch
from muster.state.review import review
from muster.state.submissions import key_of
from muster.state.summary import GangSummary, summarise
from muster.state.units import Ticket


class State:
    def __init__(self, framework: Framework, scheduler_names: Iterable[str]) -> None:
        self.books = Books(framework, frozenset(scheduler_names))
        self.framework = framework
        self._attempt: Attempt | None = None

    @property
    def leading(self) -> bool:
        return self.books.epoch is not None

    @property
    def has_work(self) -> bool:
        """Whether `open_attempt` is worth calling."""
        return bool(self.books.queue) and self._attempt is None

    @property
    def next_deadline(self) -> float | None:
        """When `settle` must be called even if no event has come."""
        books = self.books
        times = books.timers.earliest, books.next_tick, books.units.next_deadline
        return min(filter(None, (*times, books.queue.next_deadline)), default=None)

    @property
    def next_retry(self) -> float | None:
        """From when `RetryDue` finds a parked gang to try."""
        return None

    def apply(self, event: events.Event, now: float) -> None:
        assert self._attempt is None, "the ledger must not change under an open plan"
        books = self.books
        books.ledger.accounts.now = now
        match event:
            case events.PodUpdated(pod):
                intake.put_pod(books, pod.uid, pod, now)
            case events.BindSucceeded(plan_id, uid, node):
                if launch := self._binding(plan_id, uid):
                    intake.put_pod(books, uid, launch.as_bound(books.pods[uid], node), now)
            case events.PodDeleted(uid):
                intake.put_pod(books, uid, None, now)
            case events.BindFailed(plan_id, uid, error):
                if launch := self._binding(plan_id, uid):
                    launches.unreserve(books, launch, uid, error, now)
            case events.StepFinished(plan_id, error):
                if launch := books.launches.get(plan_id):
                    launches.finish_step(books, launch, error, now)
            case events.NodeUpdated(node):
                books.catalog.nodes[node.name] = node
                intake.put_node(books, node, now)
            case events.NodeDeleted(name):
                books.catalog.nodes.pop(name, None)
                intake.remove_node(books, name, now)
            case events.PodGroupUpdated(group):
                intake.put_pod_group(books, group.key, group, now)
            case events.PodGroupDeleted(key):
                intake.put_pod_group(books, key, None, now)
            case events.EntryUpdated(entry):
                intake.put_entry(books, type(entry), entry.key, entry, now)
            case events.EntryDeleted(kind, key):
                intake.put_entry(books, kind, key, None, now)
            case events.DeletionRefused() | events.RetryDue():
                pass
            case events.HistoryLoaded(history, at):
                books.ledger.accounts.recall(history, at)
            case events.ReportsLost():
                for gang in books.gangs:
                    gang.conduct.reported = None
                    books.gangs.touch(gang)
            case events.LeadershipGained(epoch):
                intake.change_leadership(books, epoch, now)
            case events.LeadershipLost():
                intake.change_leadership(books, None, now)
            case _:
                assert_never(event)

    def settle(self, now: float) -> list[Effect]:
        """Draw the consequences of all that has happened, and hand over the effects."""
        assert self._attempt is None, "the ledger must not change under an open plan"
        books = self.books
        books.ledger.accounts.now = now
        intake.catch_up(books, now)
        for key in books.timers.take_due(now):
            books.gangs.touch(books.gangs[key])
        self._review(now)
        if books.units.lines and books.ledger.changes & ROOM_IN_QUEUE:
            books.units.roots.update(books.units.lines_under)
        dequeue(books, now)
        self._review(now)
        commit.wake_parked(books)
        books.queue.wake_outdated(now)
        effects, books.effects = books.effects, []
        return effects

    def open_attempt(self, now: float) -> Attempt | None:
        """Take the next gang from a settled state. Settle again if there turns out to be none."""
        assert self._attempt is None, "one plan is open at a time"
        self.books.ledger.accounts.now = now
        self._attempt = attempts.open_attempt(self.books, now)
        return self._attempt

    def close_attempt(self, outcome: Plan | Refusal, plan_id: str, now: float) -> Plan | Refusal:
        """Commit all of a plan or none of it. Returns the outcome that stands."""
        attempt, self._attempt = self._attempt, None
        assert attempt is not None
        if attempt.own_holds or attempt.yielding:  # These may end, and count against a limit.
            self.books.units.roots.update(self.books.units.lines_under)
        return commit.close_attempt(self.books, attempt, outcome, plan_id, now)

    def pod(self, uid: str) -> Pod | None:
        return self.books.pods.get(uid)

    def wants_step(self, plan_id: str) -> bool:
        return plan_id in self.books.launches

    def wants_bind(self, plan_id: str, uid: str) -> bool:
        return self._binding(plan_id, uid) is not None

    def wants_deletion(self, pod: Pod) -> bool:
        return pod.uid in self.books.released

    def wants_mark(self, job: Job) -> bool:
        """Whether a Job is as it was judged, and if it waits, is still admitted."""
        current = self.books.catalog.of(Job).get(job.key) == job
        return current and key_of(job.key) not in self.books.units.tickets

    def waiting_units(self) -> Mapping[str, Mapping[GangKey, Ticket]]:
        """By queue, the Jobs and PodGroups that wait for admission. A live view, at no cost."""
        return self.books.units.by_queue

    def waiting(self, uid: str) -> tuple[Pod, Cause] | None:
        """A pending pod of ours and why it waits, unless it is about to be bound."""
        pod = self.books.pods.get(uid)
        gang = self.books.gangs.get(pod.gang_key) if pod else None
        cause = gang.cause_of(uid) if gang and uid in gang.members.pending else None
        return (pod, cause) if pod and cause else None

    def summary(self, gang_id: str) -> GangSummary | None:
        gang = self.books.gangs.named(gang_id)
        if gang is None or not (gang.members.all or gang.conduct.reported):
            return None  # Unknown, or another scheduler's.
        return summarise(self.books, gang)

    def summaries(self) -> dict[str, GangSummary]:
        ids = {str(gang.key) for gang in self.books.gangs if gang.key.dialect is not Dialect.NONE}
        return {each: summary for each in sorted(ids) if (summary := self.summary(each))}

    def _review(self, now: float) -> None:
        books = self.books
        while (gangs := books.gangs.take_touched()) or books.stirred:
            review(books, gangs, now)
            stirred, books.stirred = books.stirred, set()
            for node in sorted(stirred & books.turns.keys()):
                launches.take_turns(books, node)

    def _binding(self, plan_id: str, uid: str) -> Launch | None:
        launch = self.books.launches.get(plan_id)
        return launch if launch and uid in launch.unbound else None
