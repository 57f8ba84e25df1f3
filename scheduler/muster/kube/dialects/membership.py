"""Reads which gang a pod belongs to, from the keys of any dialect."""

from msgspec import structs

from muster.kube.dialects import kueue
from muster.kube.dialects.adapter import Adapter
from muster.kube.dialects.godel import Godel
from muster.kube.dialects.kai import Kai
from muster.kube.dialects.koordinator import Koordinator
from muster.kube.dialects.kubernetes import Kubernetes
from muster.kube.dialects.scheduler_plugins import SchedulerPlugins
from muster.kube.dialects.settings import POD_GROUP, gang_name, invalid, read_settings
from muster.kube.dialects.volcano import Volcano, role_of
from muster.model import limits
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError
from muster.model.gangs import NO_GANG, Dialect, GangSpec, Membership
from muster.model.wire import Metadata

# In order of precedence, for a pod that has the keys of several.
ADAPTERS: dict[Dialect, Adapter] = {
    adapter.dialect: adapter
    for adapter in (Godel(), Volcano(), SchedulerPlugins(), Koordinator(), Kai(), Kubernetes())
}

_READERS = (*(adapter.membership for adapter in ADAPTERS.values()), kueue.membership)
_BY_SCHEDULER = {name: each for each in ADAPTERS.values() for name in each.usual_schedulers}
_NOTHING_STATED = GangSpec()


def read_membership(pod: Metadata, scheduler_name: str) -> tuple[Membership | None, GangSpec]:
    """A pod's gang and its settings. If its gang keys are invalid, the settings say why."""
    if not pod.annotations and not pod.labels:
        return None, _NOTHING_STATED
    settings = read_settings(pod)
    try:
        named = _named(pod, scheduler_name)
    except InputError as error:
        return None, GangSpec(problem=invalid(POD_GROUP, error))
    if named is not None:
        role = role_of(pod)
        if len(named.name) > limits.NAME_LENGTH.most or len(role) > limits.NAME_LENGTH.most:
            what = f"The name of the gang or role of pod {pod.key}"
            return None, GangSpec(problem=invalid(what, f"it has {limits.NAME_LENGTH.complaint}"))
        spec = settings if named.spec == _NOTHING_STATED else settings.over(named.spec)
        return structs.replace(named, spec=spec, role=role), settings if named.generated else spec
    gang_only = (settings.min_member, settings.mode, settings.wait_seconds, settings.repair_seconds)
    if settings.problem or not any((*gang_only, settings.gang_group, settings.subgroup_size)):
        return None, settings
    # Most likely the key is misspelt, and to bind the pod alone would split its gang.
    problem = Cause(
        Reason.INVALID, f"Pod {pod.key} has gang settings, but no {POD_GROUP}.", NO_GANG
    )
    return None, structs.replace(settings, problem=problem)


def _named(pod: Metadata, scheduler_name: str) -> Membership | None:
    usual = _BY_SCHEDULER.get(scheduler_name)
    if usual and (membership := usual.membership(pod)) and not membership.generated:
        return membership
    name = pod.annotations.get(POD_GROUP, pod.labels.get(POD_GROUP))
    if name is not None:
        return Membership(Dialect.MUSTER, gang_name(name))
    generated = None
    for read in _READERS:
        if (membership := read(pod)) and not membership.generated:
            return membership
        generated = generated or membership
    return generated
