"""Owns every gang, with its PodGroup and its Jobs, and which gangs need another look."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter

from msgspec import structs

from muster.framework import Catalog
from muster.model.catalog import Job, KindAccess, PriorityClass, missing_right
from muster.model.causes import Cause, Reason
from muster.model.gangs import OPTIONAL_POD_GROUPS, Dialect, GangKey, GangSpec, PodGroup
from muster.model.pods import Pod
from muster.model.provisioning import without_citation
from muster.model.queues import Queue
from muster.state.change_log import ChangeLog
from muster.state.gangs.gang import Gang
from muster.state.gangs.jobs import JobIndex
from muster.state.gangs.members import Stage, stage_of
from muster.state.gangs.status import GangStatus, of_plain_pod, resolve
from muster.state.gangs.subgroups import in_its_subgroup
from muster.state.gangs.topologies import TopologyKeys

_ASKED = attrgetter("shape", "labels", "owners", "settings", "leads", "problem", "deadline_seconds")
_DIALECT_ORDER = {dialect: at for at, dialect in enumerate(Dialect)}


class GangCache:
    def __init__(
        self,
        catalog: Catalog,
        scheduler_names: frozenset[str],
        amend_template: Callable[[Pod], Pod],
        plugins_are_built_in: bool,
    ) -> None:
        self._plugins_are_built_in = plugins_are_built_in
        self.amend_template = amend_template
        self.scheduler_names = scheduler_names
        self.jobs = JobIndex(scheduler_names)
        self.arrivals = itertools.count()  # Jobs that wait take their numbers here too.
        self.earlier_arrivals: Mapping[tuple[str, str], int] = {}  # Only a copy has any.
        self.revision = 0  # Changes whenever any gang may have.
        self.changed_while_running = ChangeLog[GangKey]()
        self._catalog = catalog
        self._gangs: dict[GangKey, Gang] = {}
        self._by_name: dict[tuple[str, str], list[Gang]] = {}
        # Good until `refresh`, which follows each change to what `resolve` reads of a gang.
        self._statuses: dict[Gang, GangStatus] = {}
        self._dirty: dict[Gang, None] = {}
        self._activated: set[Gang] = set()
        self._topology_keys = TopologyKeys(catalog)
        self._naming_topologies: dict[Gang, None] = {}

    def __iter__(self) -> Iterator[Gang]:
        return iter(self._gangs.values())

    def arrival_of(self, key: GangKey) -> int:
        earlier = self.earlier_arrivals and self.earlier_arrivals.get(key[:2])
        return earlier or next(self.arrivals)

    def get(self, key: GangKey) -> Gang | None:
        return self._gangs.get(key)

    def __getitem__(self, key: GangKey) -> Gang:
        """The gang with this key, which is made if it is new."""
        gang = self._gangs.get(key)
        if gang is None:
            gang = self._gangs[key] = Gang(key, self.arrival_of(key))
            if not gang.is_plain_pod:
                same_name = [*self.with_same_name(key.namespace, key.name), gang]
                same_name.sort(key=_precedence)
                self._by_name[key.namespace, key.name] = same_name
        return gang

    def with_same_name(self, namespace: str, name: str) -> list[Gang]:
        """The gangs of one name: one for each dialect, and each CronJob run, that uses it."""
        return self._by_name.get((namespace, name), [])

    def named(self, gang_id: str, like: GangKey | None = None) -> Gang | None:
        """The gang that "namespace/name" means: one with members, at best one `like` this."""
        namespace, _, name = gang_id.partition("/")
        same_name = self.with_same_name(namespace, name)
        if len(same_name) == 1:
            return same_name[0]

        def fit(gang: Gang) -> tuple[bool, ...]:
            alike = (gang.key.run == like.run, gang.key.dialect is like.dialect) if like else ()
            return gang.key.run >= 0, bool(gang.members.all), *alike

        return max(same_name, key=fit, default=None)

    def pod_group_of(self, key: GangKey) -> PodGroup | None:
        """Pods that use Muster's own key take a PodGroup of that name in any dialect."""
        if key.dialect is Dialect.OWNER:
            return gang.pod_group if (gang := self.get(key)) else None
        for each in self.with_same_name(key.namespace, key.name):
            shared = key.dialect is Dialect.MUSTER and not (each.foreign or each.is_owned)
            if each.pod_group and (each.key.dialect is key.dialect or shared):
                return each.pod_group
        return None

    def status(self, gang: Gang) -> GangStatus:
        status = self._statuses.get(gang)
        if status is None:
            lead = gang.members.lead
            if gang.is_plain_pod:
                spec = lead.settings if lead else GangSpec()
                has_keys = spec.required_topology or spec.preferred_topology
                status = of_plain_pod(lead, self._with_topology(gang, spec) if has_keys else spec)
            else:
                group, classes = self.pod_group_of(gang.key), self._catalog.of(PriorityClass)
                spec = group.spec.over(gang.members.spec) if group else gang.members.spec
                for pods in group.later_stages.values() if group else ():
                    # What later members will state must hold from the first stage on.
                    spec = spec.over(pods[0].membership.spec) if pods[0].membership else spec
                spec = self._with_topology(gang, spec)
                resource = None if group else OPTIONAL_POD_GROUPS.get(gang.key.dialect)
                if resource and (why := missing_right(self._catalog.of(KindAccess), resource)):
                    cause = Cause(Reason.WAITING_FOR_POD_GROUP, f"{why}.")
                    spec = structs.replace(spec, problem=cause)
                status = resolve(gang, spec, group, self.jobs.of(gang), classes)
                if status.expected and any(pod.shape.device_claims for pod in status.expected):
                    expected = [*map(self.amend_template, status.expected)]
                    status = structs.replace(status, expected=expected)
            if spec.queue is None and (queue := self.queue_of(lead, spec)):
                status = structs.replace(status, spec=structs.replace(status.spec, queue=queue))
            self._statuses[gang] = status
        return status

    def queue_of(self, pod: Pod | None, spec: GangSpec) -> str | None:
        """The queue that a pod names: by its gang's settings, its Job's label, or KAI's keys."""
        named = spec.queue or self.jobs.queue_of(pod)
        if named or spec.optional_queue is None:
            return named
        return spec.optional_queue if spec.optional_queue in self._catalog.of(Queue) else None

    def _with_topology(self, gang: Gang, spec: GangSpec) -> GangSpec:
        resolved = self._topology_keys.resolved(spec)
        if resolved is not None:
            self._naming_topologies[gang] = None
        return resolved or spec

    def note_topologies_changed(self) -> None:
        """A Topology or a HyperNode has changed, or the right to read them."""
        self._topology_keys = TopologyKeys(self._catalog)
        gangs, self._naming_topologies = self._naming_topologies, {}
        for gang in gangs:
            self.activate(gang)

    def stated_priority(self, gang: Gang) -> int:
        """The highest that a gang's PodGroup or members state, whatever their records say."""
        group, pods = self.pod_group_of(gang.key), gang.members.all.values()
        named = (
            self._catalog.of(PriorityClass).get(group.spec.priority_class or "") if group else None
        )
        own = (pod.priority for pod in pods if not pod.placement or pod.placement.priority is None)
        return named.value if named else (group and group.spec.priority) or max(own, default=0)

    def of_pod(self, pod: Pod | None) -> Gang | None:
        """A plain pod has a gang only while it waits for us."""
        if pod and (pod.membership or (not pod.node and self.is_ours(pod))):
            return self[pod.gang_key]
        return None

    def as_member(self, pod: Pod, old: Pod | None) -> Pod:
        """A pod that names a gang, with its run and its sub-group."""
        pod = self.jobs.in_its_run(pod, old)
        group = self.pod_group_of(pod.gang_key)
        return in_its_subgroup(pod, group.spec if group else None)

    def is_ours(self, pod: Pod) -> bool:
        return pod.scheduler_name in self.scheduler_names

    def put_member(self, gang: Gang, old: Pod | None, new: Pod | None) -> bool:
        """Returns whether the change could spoil a plan that was made before it."""
        pod = new or old
        assert pod is not None
        if old and new and old.uid in gang.members.bound and gang.members.is_same_member(old, new):
            gang.members.update_bound(new)
            if old.phase != new.phase:  # It has begun to run, which only its PodGroup is told.
                self.review_again(gang)
            if old.running_since != new.running_since or old.terminating != new.terminating:
                self.changed_while_running.add(gang.key)
            return False
        if self.is_ours(pod):
            gang.members.replace(old, new)
            self.jobs.count_member(gang.key, old, new)
        else:
            (gang.foreign.add if new else gang.foreign.discard)(pod.uid)
        if pod.uid not in gang.members.pending:
            gang.unreported.discard(pod.uid)
        elif old is None or old.gated:
            gang.unreported.add(pod.uid)
        (self.touch if old else self.activate)(gang)
        if (old is None or new is None) and pod.membership:
            for each in self.with_same_name(gang.key.namespace, gang.key.name):
                self.touch(each)  # Whose the PodGroup is depends on who has pods.
        return old is not None and (new is None or not self._asks_the_same(old, new))

    def _asks_the_same(self, old: Pod, new: Pod) -> bool:
        """In all that an attempt depends on. Writing a pod's condition must not wake its gang."""
        stage = stage_of(old)
        if stage is not stage_of(new) or old.membership != new.membership:
            return False
        if stage is not Stage.PENDING:
            return True
        # What Muster reads of the annotations is in other fields, but a user's plugin may read any.
        return _ASKED(old) == _ASKED(new) and (
            self._plugins_are_built_in
            or without_citation(old.annotations) == without_citation(new.annotations)
        )

    def put_pod_group(self, key: GangKey, group: PodGroup | None) -> list[Gang]:
        """Returns the gangs whose terms have changed."""
        owner = self[key]
        old, owner.pod_group = owner.pod_group, group
        same_name = self.with_same_name(key.namespace, key.name)
        users = [each for each in same_name if each.key.dialect in (key.dialect, Dialect.MUSTER)]
        users = [owner] if owner.is_owned else users
        for gang in users:
            self.touch(gang)
            if old and (group is None or group.uid != old.uid):
                gang.end_run()
        return users if _terms(old) != _terms(group) else []

    def put_job(self, old: Job | None, new: Job | None) -> list[Pod]:
        """Returns the members that came before their Job, and belong to another run's gang."""
        keys = [*self.jobs.gangs_of(old)] if old else []
        self.jobs.replace(old, new)
        keys += self.jobs.gangs_of(new) if new else ()
        gangs = [gang for gang in map(self.get, dict.fromkeys(keys)) if gang]
        for gang in gangs:
            self.activate(gang)
        run = self.jobs.run_of(new.uid) if new else 0
        strays = (g.members.all.values() for g in gangs if g.key.run != run and not g.is_owned)
        return [pod for pods in strays for pod in pods if new and pod.owner_uid == new.uid]

    def take_superseded(self) -> list[Pod]:
        """The members of changed gangs that belong to an earlier run, and must be read again."""
        pods = []
        for gang in filter(self.jobs.may_supersede, self._dirty):
            pods += self.jobs.supersede(gang, sized=self.status(gang).quorum is not None)
        return pods

    def touch(self, gang: Gang) -> None:
        """Have a gang resolved and reviewed again."""
        self.refresh(gang)
        self._dirty[gang] = None

    def review_again(self, gang: Gang) -> None:
        """Like `touch`, after a change that `resolve` does not read."""
        self._dirty[gang] = None

    def activate(self, gang: Gang) -> None:
        """A gang has changed so that it may fit now, so have it queued again as well."""
        self._activated.add(gang)
        self.touch(gang)

    def requeue(self, gang: Gang) -> None:
        """Like `activate`, for a gang that is as it was, but whose gang group has changed."""
        self._activated.add(gang)
        self._dirty[gang] = None

    def is_activated(self, gang: Gang) -> bool:
        return gang in self._activated

    def deactivate(self, gang: Gang) -> None:
        """The scheduling queue or a plan has taken the gang as it is now."""
        self._activated.discard(gang)

    def refresh(self, gang: Gang) -> None:
        """Resolve a gang again after its phase has moved. Its review is under way, or due."""
        self.revision += 1
        if gang.members.bound:
            self.changed_while_running.add(gang.key)
        self._statuses.pop(gang, None)

    def take_dirty(self) -> list[Gang]:
        dirty, self._dirty = self._dirty, {}
        return list(dirty)

    def forget(self, gang: Gang) -> None:
        self._statuses.pop(gang, None)
        self._dirty.pop(gang, None)
        self._activated.discard(gang)
        self._naming_topologies.pop(gang, None)
        del self._gangs[gang.key]
        if not gang.is_plain_pod:
            self.changed_while_running.forget(gang.key)
            name = gang.key.namespace, gang.key.name
            self._by_name[name] = [each for each in self._by_name[name] if each is not gang]
            if not self._by_name[name]:
                del self._by_name[name]


def _precedence(gang: Gang) -> tuple[int, bool, int]:
    return _DIALECT_ORDER[gang.key.dialect], gang.key.run < 0, gang.key.run


def _terms(group: PodGroup | None) -> tuple[object, ...] | None:
    if group is None:
        return None
    return group.uid, group.spec, group.deadline, group.timed_out, group.later_stages
