"""Decides when a gang's later stages, whose pods do not exist yet, need room found for them.

A gang starts only if its later stages fit too, and the commit turns their places into holds. Those
stay put while earlier stages bind, until the real pods take them or `maxHoldTime` has passed.
"""

from collections.abc import Sequence

from msgspec import structs

from muster.framework import Hold
from muster.model.pods import Pod
from muster.state.cache.holds import HoldCache
from muster.state.gangs.gang import Gang
from muster.state.gangs.status import GangStatus


def required(gang: Gang, status: GangStatus) -> list[Pod]:
    """The stand-ins that a gang's next plan must place."""
    return [] if _is_between_stages(gang) else [*map(_without_claims, _stand_ins(status))]


def optional(gang: Gang, unheld: list[Pod]) -> list[Pod]:
    """The stand-ins that its next plan places if it can."""
    return [*map(_without_claims, unheld)] if _is_between_stages(gang) else []


def usable_holds(gang: Gang, status: GangStatus, holds: list[Hold]) -> list[Hold]:
    """Those of a gang's own holds that its next cycle may use, and replaces."""
    kept = {pod.uid for pod in status.expected} if _is_between_stages(gang) else ()
    return [hold for hold in holds if hold.pod.uid not in kept]


def unheld(gang: Gang, status: GangStatus, holds: HoldCache, bound_after: float) -> list[Pod]:
    """The stand-ins whose holds a restart or a rival has ended, if the gang began recently."""
    recent = status.expected and gang.record and gang.record.at > bound_after
    return [pod for pod in _stand_ins(status) if not holds.get(pod.uid)] if recent else []


def _is_between_stages(gang: Gang) -> bool:
    """The members of a gang that runs must not wait until its later stages fit as well."""
    return bool(gang.members.bound and gang.members.pending)


def _stand_ins(status: GangStatus) -> Sequence[Pod]:
    """Whoever lifts a pod's gate may pin it elsewhere, and Kueue has counted its room already."""
    return () if any(pod.gated for pod in status.expected) else status.expected


def _without_claims(pod: Pod) -> Pod:
    """A later pod's claims may be created only with it, so nothing must wait for them."""
    if not pod.shape.claims:
        return pod
    return structs.replace(pod, shape=structs.replace(pod.shape, claims=()))
