"""Which gang a pod belongs to, whichever dialect it says so in."""

from msgspec import structs

from muster.kube.dialects.adapter import Adapter
from muster.kube.dialects.godel import Godel
from muster.kube.dialects.koordinator import Koordinator
from muster.kube.dialects.scheduler_plugins import SchedulerPlugins
from muster.kube.dialects.settings import POD_GROUP, gang_name, invalid, read_settings
from muster.kube.dialects.volcano import Volcano, role_of
from muster.kube.wire.common import Metadata
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError
from muster.model.gangs import Dialect, GangSpec, Membership

# In order of precedence, for a pod that has the keys of several.
ADAPTERS: dict[Dialect, Adapter] = {
    adapter.dialect: adapter for adapter in (Godel(), Volcano(), SchedulerPlugins(), Koordinator())
}

_BY_SCHEDULER = {name: each for each in ADAPTERS.values() for name in each.usual_schedulers}
_NOTHING_STATED = GangSpec()


def read_membership(pod: Metadata, scheduler_name: str) -> tuple[Membership | None, Cause | None]:
    """A pod's gang, or else what is wrong with its gang keys, if anything."""
    if not pod.annotations and not pod.labels:
        return None, None
    settings = read_settings(pod)
    try:
        named = _named(pod, scheduler_name)
    except InputError as error:
        return None, invalid(POD_GROUP, error)
    if named is not None:
        spec = settings if named.spec == _NOTHING_STATED else settings.over(named.spec)
        return structs.replace(named, spec=spec, role=role_of(pod)), None
    if settings.problem or settings == _NOTHING_STATED:
        return None, settings.problem
    # Most likely the key is misspelt, and to bind the pod alone would split its gang.
    return None, Cause(Reason.INVALID, f"Pod {pod.key} has gang settings, but no {POD_GROUP}.")


def _named(pod: Metadata, scheduler_name: str) -> Membership | None:
    usual = _BY_SCHEDULER.get(scheduler_name)
    if usual and (membership := usual.membership(pod)):
        return membership
    name = pod.annotations.get(POD_GROUP, pod.labels.get(POD_GROUP))
    if name is not None:
        return Membership(Dialect.MUSTER, gang_name(name))
    return next(filter(None, (each.membership(pod) for each in ADAPTERS.values())), None)
