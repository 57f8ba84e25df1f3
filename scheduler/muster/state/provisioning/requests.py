"""Owns which gangs ask an autoscaler for nodes, and keeps one ProvisioningRequest for each.

A gang asks while its quorum is refused as `Unschedulable`, which means that it has its members and
that its queue could use the nodes. No request ever affects where or when a gang is placed.
"""

import math

from muster.framework import Accounts, Catalog, Demand
from muster.model.catalog import Entry, KindAccess
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangKey
from muster.model.provisioning import (
    CLASS_NAME,
    CONSUMES,
    NAME_PREFIX,
    Outcome,
    ProvisioningRequest,
    Purpose,
    why_unusable,
)
from muster.state.effects import CancelRequest, CiteRequest, Emit
from muster.state.gangs.cache import GangCache
from muster.state.gangs.gang import Gang
from muster.state.provisioning.scale_ups import ENDINGS, ScaleUp, scale_up_for, with_remark

# A request that is deleted at once may never come through the watch.
_ANSWER_SECONDS = 120.0


class Provisioning:
    def __init__(self, catalog: Catalog, accounts: Accounts, gangs: GangCache, emit: Emit) -> None:
        self._catalog = catalog
        self._accounts = accounts
        self._gangs = gangs
        self._emit = emit
        self._scale_ups: dict[Gang, ScaleUp] = {}
        self._stored: dict[GangKey, dict[str, ProvisioningRequest]] = {}  # Then by UID.
        self._gang_by_uid: dict[str, GangKey] = {}
        self._cancelled: set[str] = set()
        self._cited: dict[Gang, dict[str, str | None]] = {}  # What each pod was last told to cite.
        self._to_cite: set[Gang] = set()  # Their pods are to be checked in the next review.
        self._notes: dict[Gang, Cause] = {}

    def shown(self, gang: Gang, cause: Cause | None) -> Cause | None:
        """A member's cause, with how its gang's request stands."""
        note = self._notes.get(gang)
        if not (note and cause and cause.reason is Reason.UNSCHEDULABLE):
            return cause
        return Cause(note.reason, f"{note.message} {cause.message}", f"{note.key} {cause.key}")

    def wants(self, purpose: Purpose) -> bool:
        return self._awaiting(purpose) is not None

    def recall(self) -> None:
        """A new leader adopts the stored requests."""
        for key in self._catalog.of(ProvisioningRequest):
            self.note_request(key, None)

    def note_request(self, name: str, old: Entry | None) -> None:
        """The catalog has a new version of a request, or has lost it."""
        new = self._catalog.of(ProvisioningRequest).get(name)
        if isinstance(old, ProvisioningRequest) and (key := self._gang_by_uid.pop(old.uid, None)):
            del self._stored[key][old.uid]
            if not self._stored[key]:
                del self._stored[key]
            if not (new and new.uid == old.uid):
                self._cancelled.discard(old.uid)
            self._gangs.touch(self._gangs[key])
        if new and (key := self._gang_of(new)):
            self._stored.setdefault(key, {})[new.uid], self._gang_by_uid[new.uid] = new, key
            self._gangs.touch(self._gangs[key])

    def note_failure(self, purpose: Purpose, error: str, *, forbidden: bool) -> None:
        if found := self._awaiting(purpose):
            gang, scale_up = found
            scale_up.fail(
                f"Muster cannot create a ProvisioningRequest: {error}", self._accounts.now
            )
            scale_up.forbidden = scale_up.failure if forbidden else ""
            self._gangs.touch(gang)

    def note_refusal(self, gang: Gang, demand: Demand) -> None:
        """A cycle has bound nothing, and `review` will follow. A plain pod is whole as it is."""
        if gang.is_plain_pod or _is_undecided(gang):
            return
        provisioning = self._accounts.tree.provisioning(demand.queue)
        new = scale_up_for(demand, provisioning) if provisioning and _lacks_nodes(gang) else None
        old = self._scale_ups.get(gang)
        if new is None:
            self._scale_ups.pop(gang, None)
        elif old and old.wanted.purpose == new.wanted.purpose:
            old.wanted, old.uids = new.wanted, new.uids
        else:
            self._scale_ups[gang] = new
        self._to_cite.add(gang)

    def review(self, gang: Gang, now: float) -> float:
        """Returns when to review the gang again."""
        if _is_undecided(gang):
            return math.inf
        scale_up = self._scale_ups.get(gang)
        if scale_up and not (_lacks_nodes(gang) and self._gangs.status(gang).needed):
            del self._scale_ups[gang]
            scale_up = None
        if not (scale_up or gang.key in self._stored) or (
            gang.members.pending and self._api_problem
        ):
            scale_up = None  # Any request stays, to be adopted once the API can be used again.
        else:
            stored = list(self._stored.get(gang.key, {}).values())
            stored = [each for each in stored if each.uid not in self._cancelled]
            if scale_up:
                self._advance(gang, scale_up, stored, now)
            self._cancel_unused(gang, scale_up, stored)
        if not gang.members.pending:
            self._cited.pop(gang, None)
        if gang in self._to_cite:
            self._to_cite.remove(gang)
            self._cite(gang, scale_up)
        self._set_note(gang, scale_up.note if scale_up else None)
        return scale_up.due if scale_up else math.inf

    @property
    def _api_problem(self) -> str:
        return why_unusable(self._catalog.of(KindAccess))

    def _gang_of(self, request: ProvisioningRequest) -> GangKey | None:
        """None for the requests of others, which include other installations of Muster."""
        purpose = request.purpose
        if not (purpose and purpose.scheduler in self._gangs.scheduler_names):
            return None
        # An earlier leader may have given another number to a run of the gang.
        runs = self._gangs.with_same_name(purpose.gang.namespace, purpose.gang.name)
        owning = (run.key for run in runs if any(uid in run.members.all for uid in request.owners))
        return next(owning, purpose.gang)

    def _awaiting(self, purpose: Purpose) -> tuple[Gang, ScaleUp] | None:
        gang = self._gangs.get(purpose.gang)
        scale_up = self._scale_ups.get(gang) if gang else None
        waits = (
            scale_up
            and scale_up.wanted.purpose == purpose
            and not (scale_up.request or scale_up.failure)
        )
        return (gang, scale_up) if gang and scale_up and waits else None

    def _advance(
        self, gang: Gang, scale_up: ScaleUp, stored: list[ProvisioningRequest], now: float
    ) -> None:
        before = scale_up.request.name if scale_up.request else None
        matching = filter(scale_up.is_met_by, stored)
        request = min(matching, key=lambda e: (e.name != before, e.created, e.name), default=None)
        if request and request.outcome not in ENDINGS:
            scale_up.due, scale_up.failure, scale_up.forbidden = math.inf, "", ""
        elif request and not scale_up.failure:
            ending = f"ProvisioningRequest {request.name} {ENDINGS[request.outcome]}"
            scale_up.fail(with_remark(ending, request), now)
        elif before and not scale_up.failure:
            scale_up.fail(f"ProvisioningRequest {before} was deleted", now)
        # A request that has ended stays until the next is due, for people to read.
        if now >= scale_up.due:
            request, scale_up.failure, scale_up.due = None, "", math.inf
            if scale_up.wanted.pod_sets:
                scale_up.due = now + _ANSWER_SECONDS
                self._emit(scale_up.wanted)
        scale_up.request = request
        if before != (request.name if request else None):
            self._to_cite.add(gang)

    def _cancel_unused(
        self, gang: Gang, scale_up: ScaleUp | None, stored: list[ProvisioningRequest]
    ) -> None:
        # The room that is held for a later stage looks unneeded, unless it is still booked.
        keeps_booking = not scale_up and gang.members.bound and self._gangs.status(gang).expected
        for request in stored:
            booked = keeps_booking and request.outcome is Outcome.PROVISIONED
            if not (booked or (scale_up and request is scale_up.request)):
                self._cancelled.add(request.uid)
                self._emit(CancelRequest(request))

    def _cite(self, gang: Gang, scale_up: ScaleUp | None) -> None:
        """A pod that went on citing a request that has gone would never get a node bought."""
        cited = self._cited.get(gang, {})
        for uid, pod in gang.members.pending.items():
            name = (
                scale_up.request.name
                if scale_up and scale_up.request and uid in scale_up.uids
                else None
            )
            current = cited[uid] if uid in cited else pod.annotations.get(CONSUMES)
            if name != current and (current or NAME_PREFIX).startswith(NAME_PREFIX):
                self._cited.setdefault(gang, {})[uid] = name
                class_name = scale_up.wanted.provisioning.class_name if scale_up and name else None
                self._emit(CiteRequest(pod, {CONSUMES: name, CLASS_NAME: class_name}))

    def _set_note(self, gang: Gang, note: Cause | None) -> None:
        old = self._notes.pop(gang, None)
        if note:
            self._notes[gang] = note
        if (old and old.key) != (note and note.key):
            gang.report_again()


def _is_undecided(gang: Gang) -> bool:
    """A gang that is being bound, or has no verdict, may yet turn out to need its request."""
    cause = gang.wait.cause
    return bool(gang.plan or (gang.members.pending and (not cause or cause.reason is Reason.ERROR)))


def _lacks_nodes(gang: Gang) -> bool:
    cause = gang.wait.cause
    return bool(gang.members.pending and cause and cause.reason is Reason.UNSCHEDULABLE)
