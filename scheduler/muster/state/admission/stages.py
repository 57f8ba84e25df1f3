"""Decides when a gang's later stages, whose pods do not exist yet, need room found for them.

A gang starts only if its later stages fit too, and the commit turns their places into holds. Those
stay put while earlier stages bind, until the real pods take them or `maxHoldTime` has passed.
"""

from msgspec import structs

from muster.framework import Hold
from muster.model.pods import Pod
from muster.state.cache.holds import HoldCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.status import GangStatus


def to_plan(gang: Gang, status: GangStatus) -> list[Pod]:
    """The stand-ins to place in a gang's next cycle."""
    if _is_between_stages(gang) or _is_gated(status):
        return []
    return [_without_claims(pod) if pod.shape.claims else pod for pod in status.expected]


def usable_holds(gang: Gang, status: GangStatus, holds: list[Hold]) -> list[Hold]:
    """Those of a gang's own holds that its next cycle may use, and replaces."""
    kept = {pod.uid for pod in status.expected} if _is_between_stages(gang) else ()
    return [hold for hold in holds if hold.pod.uid not in kept]


def lacks_holds(gang: Gang, status: GangStatus, holds: HoldCache, bound_after: float) -> bool:
    """Whether a gang that began after some time has lost holds, to a restart or to a rival."""
    recent = gang.record is not None and gang.record.at > bound_after
    return (
        recent and not _is_gated(status) and not all(holds.get(pod.uid) for pod in status.expected)
    )


def _is_between_stages(gang: Gang) -> bool:
    """The members of a gang that runs must not wait until its later stages fit as well."""
    return bool(gang.members.bound and gang.members.pending)


def _is_gated(status: GangStatus) -> bool:
    """Whoever lifts a pod's gate may pin it elsewhere, and Kueue has counted its room already."""
    return any(pod.gated for pod in status.expected)


def _without_claims(pod: Pod) -> Pod:
    """A later pod's claims may be created only with it, so nothing must wait for them."""
    return structs.replace(pod, shape=structs.replace(pod.shape, claims=()))
