"""Takes a PodGroup's change to its gangs, their pods and their plans."""

from muster.model.gangs import Dialect, GangKey, PodGroup
from muster.state.admission.suspended import SuspendedWorkloads
from muster.state.binding.plans import BindingPlans
from muster.state.cache.pods import PodCache
from muster.state.gangs.cache import GangCache
from muster.state.gangs.owners import OwnerIndex
from muster.state.gangs.scheduling_groups import SchedulingGroups
from muster.state.gangs.subgroups import has_subgroups
from muster.state.handlers.pods import PodHandler


class PodGroupHandler:
    def __init__(
        self,
        pods: PodCache,
        gangs: GangCache,
        scheduling_groups: SchedulingGroups,
        owners: OwnerIndex,
        suspended: SuspendedWorkloads,
        plans: BindingPlans,
        pod_handler: PodHandler,
    ) -> None:
        self._pods = pods
        self._gangs = gangs
        self._scheduling_groups = scheduling_groups
        self._owners = owners
        self._suspended = suspended
        self._plans = plans
        self._pod_handler = pod_handler

    def put(self, key: GangKey, group: PodGroup | None, now: float) -> None:
        reread = self._scheduling_groups.put_pod_group(key, group)
        self._pod_handler.read_again(list(filter(None, map(self._pods.get, reread))), now)
        group = None if group and group.basic else group
        old = self._gangs[key].pod_group
        if old and (group is None or group.uid != old.uid):
            self._suspended.forget(key)
        changed = self._gangs.put_pod_group(key, group)
        if key.dialect is Dialect.KUBERNETES and (old is None) != (group is None):
            self._owners.note_scheduling_group(key)
        cut = any(has_subgroups(each.spec) for each in (old, group) if each)
        if changed:
            self._suspended.note_terms_changed(key)
        for gang in changed:
            self._plans.note_gang_changed(gang, now)
            members = gang.members
            self._pod_handler.read_again(
                list((members.all if cut else members.bound).values()), now
            )
