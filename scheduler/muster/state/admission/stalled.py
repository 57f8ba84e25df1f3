"""For how long an admitted workload keeps its quota, if freed room or quota would not start it."""

import math

from muster.model.causes import Reason
from muster.state.admission import units
from muster.state.gangs.gang import Gang
from muster.state.gangs.status import GangStatus
from muster.state.quota.ledger import QuotaLedger

_AUTOSCALER_SECONDS = 600.0
_MEMBERS_SECONDS = 60.0
_PASSING = (Reason.UNSCHEDULABLE, Reason.WAITING_FOR_VICTIMS, Reason.WAITING_FOR_NODE)
_NEEDS_A_PERSON_OR_MEMBERS = (
    Reason.WAITING_FOR_MEMBERS,
    Reason.WAITING_FOR_POD_GROUP,
    Reason.WAITING_FOR_QUEUE,
    Reason.TIMED_OUT,
    Reason.INVALID,
    Reason.UNSUPPORTED,
)


def patience_seconds(gang: Gang, status: GangStatus, tenant: str, quota: QuotaLedger) -> float:
    """From the creation of its unplaced pods. It has no bound while the gang waits for its turn."""
    wait = gang.wait
    if not gang.members.pending:
        return _MEMBERS_SECONDS  # Scheduling gates hold them back.
    if gang.plan or wait.cause is None:
        return math.inf
    if wait.cause.reason in _NEEDS_A_PERSON_OR_MEMBERS:
        return _MEMBERS_SECONDS
    if wait.cause.reason is Reason.WAITING_FOR_QUOTA:
        cost = units.of_gang(gang, status, quota.costs, quota.now).unit.resources
        ceilings = quota.ceilings(tenant, may_borrow=status.preemptible)
        spent = tenant in quota.spent and not status.preemptible
        if spent or any(cost.get(each.resource, 0) > each.bound for each in ceilings):
            return _MEMBERS_SECONDS
    elif wait.cause.reason not in _PASSING:
        return _AUTOSCALER_SECONDS
    return _AUTOSCALER_SECONDS if wait.unfit else math.inf
