"""A coordinator plugin. Each method acts on the units whose names begin with its word."""

from muster.framework import (
    Cause,
    Ceiling,
    Code,
    Holdings,
    Plugin,
    QueueUnit,
    Reason,
    Status,
)
from muster.model.catalog import PriorityClass

GPU = "nvidia.com/gpu"
MILLION = 1_000_000


class Admission(Plugin):
    def tenant_name(self, unit: QueueUnit, holdings: Holdings) -> str:
        return "closed" if unit.name.startswith("moved") else unit.queue or "default"

    def score(self, unit: QueueUnit, holdings: Holdings) -> int:
        return 1000 if unit.name.startswith("scored") else 0

    def pre_filter(self, unit: QueueUnit, holdings: Holdings) -> Status | None:
        assert unit.kind in ("Job", "PodGroup", "Gang")
        assert unit.name in unit.key
        assert unit.tenant
        assert isinstance(unit.priority, int)
        assert {unit.preemptible, unit.may_evict} <= {False, True}
        assert holdings.catalog.of(PriorityClass) is not None
        if unit.name.startswith("early"):
            cause = Cause(Reason.REFUSED, f"The {unit.kind} is refused early.", "early")
            status = Status.unschedulable(cause)
            assert (status.is_unschedulable, status.is_success) == (True, False)
            assert (status.as_cause(), status.topic) == (cause, "early")
            return status
        if unit.name.startswith("broken"):
            return Status(Code.ERROR, ("The plugin cannot tell.",))
        return Status(Code.SKIP)

    def filter(self, unit: QueueUnit, holdings: Holdings) -> Status | None:
        if unit.name.startswith("described"):
            return _describe(unit, holdings)
        if unit.name.startswith("halved"):
            [ceiling] = holdings.accounts.ceilings(unit.tenant, credits=unit.credits)
            assert isinstance(ceiling, Ceiling)
            assert (ceiling.queue, ceiling.resource) == (unit.tenant, GPU)
            doubled = {GPU: 2 * unit.resources[GPU]}
            assert ceiling.excess(doubled) == max(ceiling.used + doubled[GPU] - ceiling.bound, 0)
            return Status.wait(ceiling.cause(doubled)) if ceiling.excess(doubled) else None
        return None

    def pre_dequeue(self, unit: QueueUnit, holdings: Holdings) -> Status | None:
        if not unit.name.startswith("late"):
            return Status(Code.SUCCESS)
        status = Status(Code.WAIT, ("Not yet",), pod_reason=Reason.WAITING_FOR_QUOTA)
        status = status.append_reason("nor soon.")
        assert (status.code, status.reasons) == (Code.WAIT, ("Not yet", "nor soon."))
        assert (status.message, status.pod_reason) == (
            "Not yet, nor soon.",
            status.as_cause().reason,
        )
        return status


def _describe(unit: QueueUnit, holdings: Holdings) -> Status:
    """Refuses a unit with its own figures."""
    spot = unit.spot_unit()
    assert spot.resources == unit.spot_resources
    assert all(each.usage is not None for each in (*unit.assumed, *unit.created))
    [quota] = holdings.quotas[unit.namespace].values()
    assert quota.selector is not None
    figures = (
        f"cpu {unit.resources['cpu']}",
        f"gpus {unit.resources[GPU] / MILLION:g}+{unit.spot_resources[GPU] / MILLION:g}",
        f"pods {unit.footprint.usage['pods']}+{unit.spot_usage['pods']}",
        f"scopes {' '.join(sorted(dict(unit.footprint.scopes)))}",
        f"quota {quota.used.get('pods', 0)}/{quota.hard['pods']}",
    )
    return Status(Code.UNSCHEDULABLE, figures)
