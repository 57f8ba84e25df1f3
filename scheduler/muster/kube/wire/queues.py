"""Decodes Queues, and describes their status."""

import math
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from muster.kube.dialects.settings import positive_seconds
from muster.model import limits
from muster.model.budgets import Budget, Period
from muster.model.errors import InputError
from muster.model.provisioning import ProvisioningClass
from muster.model.queues import GPU_PARTS, Front, Queue, format_quota, is_in_gpu_parts
from muster.model.resources import LARGEST_AMOUNT, Resources, from_milli
from muster.model.wire import Metadata, Quantities, Raw, Wire, read_milli, seconds_of

QUEUE_API = "muster.dev/v1"


class _Queue(Wire, frozen=True):
    metadata: Metadata
    spec: Any = None
    status: Any = None


class _Front(Wire, frozen=True, forbid_unknown_fields=True):
    namespace: str
    name: str
    created_before: datetime | None = None

    def read(self) -> Front:
        before = seconds_of(self.created_before)
        return Front(self.namespace, self.name, math.inf if before is None else before)


class _Budget(Wire, frozen=True):
    gpu_hours: Annotated[float, msgspec.Meta(ge=0, le=1e12)]
    period: Period


class _QueueSpec(Wire, frozen=True):
    parent: str = ""
    guarantee: Quantities = {}
    limit: Quantities = {}
    weight: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    namespaces: tuple[str, ...] = ()
    reclaim: Literal["Guarantee", "FairShare"] = "Guarantee"
    movable: bool = False
    provisioning: ProvisioningClass | None = None
    front: _Front | None = None
    repair_timeout: str | None = None
    budget: _Budget | None = None


class BudgetStatus(Wire, frozen=True, omit_defaults=True):
    spent: float  # In GPU-hours, as is `left`.
    left: float
    period_start: datetime
    period_end: datetime
    spent_at: datetime | None = None


class QueueStatus(Wire, frozen=True):
    used: dict[str, str] = {}
    borrowed: dict[str, str] = {}
    waiting: int = 0
    problem: str = ""
    warnings: list[str] | msgspec.UnsetType = msgspec.UNSET  # Left out if there are none.
    budget: BudgetStatus | msgspec.UnsetType = msgspec.UNSET


class ShownQueue(msgspec.Struct, frozen=True):
    """The status is kept out of `Queue`, or each status write would retry waiting gangs."""

    uid: str
    queue: Queue
    status: QueueStatus | None


def read_queue(raw: Raw) -> Queue:
    """A Queue with a malformed spec is read too, so that its pods can say what is wrong."""
    wire = msgspec.json.decode(raw, type=_Queue)
    try:
        spec = msgspec.convert(wire.spec or {}, _QueueSpec)
        limits.RESOURCE_NAMES.check(len(spec.guarantee.keys() | spec.limit.keys()))
        guarantee, limit = read_quota(spec.guarantee), read_quota(spec.limit)
        repair_seconds = _repair_seconds(spec.repair_timeout)
    except (msgspec.ValidationError, InputError) as error:
        return Queue(wire.metadata.name, problem=str(error))
    return Queue(
        wire.metadata.name,
        spec.parent,
        guarantee,
        limit,
        spec.weight,
        spec.namespaces,
        takes_fair_share=spec.reclaim == "FairShare",
        movable=spec.movable,
        provisioning=spec.provisioning,
        front=spec.front.read() if spec.front else None,
        repair_seconds=repair_seconds,
        budget=_budget(spec.budget, _status(wire)) if spec.budget else None,
    )


def _budget(spec: _Budget, status: QueueStatus | None) -> Budget:
    """Of the status it takes only what stays the same for the rest of a period."""
    shown = status.budget if status else None
    if not (isinstance(shown, BudgetStatus) and shown.spent_at and shown.spent >= spec.gpu_hours):
        return Budget(spec.gpu_hours, spec.period)
    spent = shown.period_start.timestamp(), shown.spent_at.timestamp()
    return Budget(spec.gpu_hours, spec.period, spent)


def _repair_seconds(text: str | None) -> float | None:
    try:
        return None if text is None else math.inf if text == "never" else positive_seconds(text)
    except InputError as error:
        raise InputError(f"{error} - at `$.repairTimeout`") from error


def read_shown_queue(raw: Raw) -> ShownQueue:
    wire = msgspec.json.decode(raw, type=_Queue)
    return ShownQueue(wire.metadata.uid, read_queue(raw), _status(wire))


def _status(wire: _Queue) -> QueueStatus | None:
    try:
        return msgspec.convert(wire.status, QueueStatus)
    except msgspec.ValidationError:
        return None


def write_quota(amounts: Resources) -> dict[str, str]:
    return {name: format_quota(name, amounts[name]) for name in sorted(amounts)}


def read_quota(quantities: Quantities) -> dict[str, int]:
    milli = read_milli(quantities)
    gpus = {
        name: min(amount * (GPU_PARTS // 1000), LARGEST_AMOUNT)
        for name, amount in milli.items()
        if is_in_gpu_parts(name)
    }
    return dict.fromkeys(milli, 0) | from_milli(milli) | gpus
