"""Reads the cause that a scheduler has last reported on a target."""

from collections import Counter
from contextlib import suppress

from msgspec import Struct

from muster.cli.explain.target import Target
from muster.kube.reading import ForbiddenError, Reader
from muster.model.gangs import PodGroup
from muster.model.wire import Wire


class ReportedCause(Struct, frozen=True):
    reason: str
    message: str


class _Event(Wire, frozen=True):
    reason: str = ""
    message: str = ""
    event_time: str | None = None
    last_timestamp: str | None = None


class _Events(Wire, frozen=True):
    items: list[_Event]


async def reported_cause(reader: Reader, target: Target) -> ReportedCause | None:
    """The pods' commonest condition, else a PodGroup's last condition or a Job's last Event."""
    unbound = [pod for pod in target.unbound if not pod.gated] or target.unbound
    if causes := Counter(pod.unscheduled[:2] for pod in unbound if pod.unscheduled):
        return ReportedCause(*causes.most_common(1)[0][0])
    if unbound or (source := target.source or target.owner) is None:
        return None
    if isinstance(target.source, PodGroup):
        match target.source.status.get("conditions"):
            case [*_, {"reason": str(reason), "message": str(message)}]:
                return ReportedCause(reason, message)
        return None
    with suppress(ForbiddenError):
        path = f"/api/v1/namespaces/{target.namespace}/events"
        selector = f"involvedObject.uid={source.uid}"
        listed = await reader.fetch(path, _Events, "list events", fieldSelector=selector)
        events = sorted(
            (
                (each.last_timestamp or each.event_time or "", each.reason, each.message)
                for each in (listed.items if listed else ())
                if each.reason in ("JobEnqueued", "QuotaNotSatisfied")
            ),
        )
        return ReportedCause(*events[-1][1:]) if events else None
    return None
