"""The admission stage, after KubeDL's job coordinator: which units enter the priority queue.

It never looks at nodes, since an autoscaler may add more for whatever has been admitted.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

from msgspec import Struct, structs

from muster.framework.accounts import Accounts, Credit
from muster.framework.config import CoordinatorConfiguration
from muster.framework.guard import Stopwatch
from muster.framework.plugin import Plugin
from muster.framework.results import check_cause
from muster.framework.snapshot import Catalog
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError, quoted
from muster.model.quotas import Footprint, ResourceQuota
from muster.model.resources import Resources


class Code(IntEnum):
    SUCCESS = 0
    ERROR = 1
    UNSCHEDULABLE = 2  # No room that is freed would help, so it keeps none from other units.
    WAIT = 3
    SKIP = 4  # The plugin abstains.


_REASONS = {
    Code.ERROR: Reason.ERROR,
    Code.UNSCHEDULABLE: Reason.REFUSED,  # No node would help, so autoscalers must not be told so.
    Code.WAIT: Reason.WAITING_FOR_QUOTA,
}


class Status(Struct, frozen=True):
    """A plugin's verdict on a unit. None counts as success too."""

    code: Code = Code.SUCCESS
    reasons: tuple[str, ...] = ()
    topic: str = ""  # As in `Cause`.
    pod_reason: Reason | None = None  # For pods' conditions, if the code's usual one is wrong.

    @classmethod
    def wait(cls, cause: Cause) -> "Status":
        return cls(Code.WAIT, (cause.message,), cause.topic, cause.reason)

    @classmethod
    def unschedulable(cls, cause: Cause) -> "Status":
        return cls(Code.UNSCHEDULABLE, (cause.message,), cause.topic, cause.reason)

    @property
    def message(self) -> str:
        return ", ".join(self.reasons)

    @property
    def is_success(self) -> bool:
        return self.code is Code.SUCCESS

    @property
    def is_unschedulable(self) -> bool:
        return self.code is Code.UNSCHEDULABLE

    def append_reason(self, *reasons: str) -> "Status":
        return structs.replace(self, reasons=(*self.reasons, *reasons))

    def as_cause(self) -> Cause | None:
        if self.is_success:
            return None
        return Cause(self.pod_reason or _REASONS[self.code], self.message, self.topic)


class QueueUnit(Struct, frozen=True):
    """A gang, a PodGroup that has no pods yet, or a suspended Job."""

    kind: str  # Gang, PodGroup or Job.
    namespace: str
    name: str
    priority: int
    resources: Resources  # What its quorum costs, in the units of quota.
    spot_resources: Resources = {}  # What its members above the quorum cost.
    queue: str | None = None  # The one that it names.
    tenant: str = ""  # The one that the tenant plugin has put it in.
    preemptible: bool = True
    may_evict: bool = False
    credits: tuple[Credit, ...] = ()  # Holds that would end, and units assumed to start.
    # The rest is for ResourceQuotas, and is empty for a gang, whose pods they count already.
    footprint: Footprint = Footprint()  # That of its quorum,
    spot_usage: Resources = {}  # and what its other members add.
    assumed: tuple[Footprint, ...] = ()  # Pods to come, of its namespace's units ahead of it,
    created: tuple[Footprint, ...] = ()  # and those of their pods that have come.
    spared: frozenset[str] = frozenset()  # For a unit with no pods: whom it may not preempt.
    continues: bool = False  # Its gang runs, and needs these members to be whole.

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.namespace}/{self.name}"

    def as_used(self, cost: Resources | None = None) -> Credit:
        """Counts its quorum, or a part of that, as in use for the units that come after it."""
        cost = self.resources if cost is None else cost
        return Credit(self.tenant, cost, -1, protected=not self.preemptible)

    def spot_unit(self) -> "QueueUnit":
        """Its members above the quorum, as a unit that comes on top of the quorum."""
        return structs.replace(
            self,
            resources=self.spot_resources,
            spot_resources={},
            may_evict=False,
            continues=False,
            credits=(*self.credits, self.as_used()),
            footprint=Footprint(self.spot_usage, self.footprint.scopes),
            spot_usage={},
            assumed=(*self.assumed, self.footprint),
        )


class Holdings(Struct, frozen=True):
    """What a coordinator plugin may read."""

    accounts: Accounts
    catalog: Catalog
    quotas: Mapping[str, Mapping[str, ResourceQuota]]  # By namespace, then by key.


class Coordinator:
    """Calls the methods `tenant_name`, `pre_filter`, `filter`, `score` and `pre_dequeue`."""

    def __init__(
        self, config: CoordinatorConfiguration, plugins: Mapping[str, Plugin], stopwatch: Stopwatch
    ) -> None:
        def methods(names: tuple[str, ...], method: str) -> list[tuple[str, Callable[..., Any]]]:
            for name in names:
                if not hasattr(plugins[name], method):
                    raise InputError(f"the coordinator plugin {quoted(name)} has no `{method}`")
            return [(name, getattr(plugins[name], method)) for name in names]

        self.config = config
        self._call = stopwatch.call
        [self._tenant] = methods((config.tenant_plugin,), "tenant_name")
        self._pre_filters = methods(config.pre_filter_plugins, "pre_filter")
        self._filters = methods(config.filter_plugins, "filter")
        self._scorers = methods(config.score_plugins, "score")
        self._pre_dequeues = methods(config.pre_dequeue_plugins, "pre_dequeue")

    def place_in_tenant(self, unit: QueueUnit, holdings: Holdings) -> QueueUnit:
        name, fn = self._tenant
        return structs.replace(unit, tenant=self._call(name, lambda: str(fn(unit, holdings))))

    def filter(self, unit: QueueUnit, holdings: Holdings) -> Status:
        """Every plugin of a stage is heard, so that the user learns all the objections at once."""
        status = self._verdict(self._pre_filters, unit, holdings)
        return self._verdict(self._filters, unit, holdings) if status.is_success else status

    def score(self, unit: QueueUnit, holdings: Holdings) -> int:
        """The higher, the sooner within its tenant."""
        return sum(self._call(name, _score, fn, unit, holdings) for name, fn in self._scorers)

    def pre_dequeue(self, unit: QueueUnit, holdings: Holdings) -> Status:
        """The last word, as a unit is about to be planned or resumed."""
        return self._verdict(self._pre_dequeues, unit, holdings)

    def _verdict(
        self, stage: list[tuple[str, Callable[..., Any]]], unit: QueueUnit, holdings: Holdings
    ) -> Status:
        verdict = _SUCCESS
        for name, fn in stage:
            if status := self._call(name, _objection, fn, unit, holdings):
                verdict = status if verdict.is_success else _both(verdict, status)
        return verdict


_SUCCESS = Status()


def _both(first: Status, second: Status) -> Status:
    """The graver objection sets the code."""
    graver, other = sorted((first, second), key=lambda status: status.code)
    topic = ", ".join(each.topic or each.message for each in (graver, other))
    return structs.replace(graver.append_reason(*other.reasons), topic=topic)


def _objection(
    fn: Callable[..., Status | None], unit: QueueUnit, holdings: Holdings
) -> Status | None:
    if (status := fn(unit, holdings)) is None:
        return None
    if not isinstance(status, Status):
        raise TypeError(f"expected a Status or None, not {status!r}")
    if status.code in (Code.SUCCESS, Code.SKIP):
        return None
    if cause := status.as_cause():
        check_cause(cause)
    return status


def _score(fn: Callable[..., int], unit: QueueUnit, holdings: Holdings) -> int:
    return int(fn(unit, holdings))
