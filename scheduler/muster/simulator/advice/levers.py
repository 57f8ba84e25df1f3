"""What a suggestion is made of, and the facts that every kind of lever starts from."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias, TypeVar

from msgspec import Struct, structs

from muster.framework.config import Config
from muster.model.catalog import Entry, Job, Template
from muster.model.gangs import Dialect, GangSpec, PodGroup
from muster.model.owners import OwnerObject
from muster.model.pods import Pod
from muster.simulator.cluster_copy import ClusterCopy, Goal
from muster.state.events import EntryUpdated, Event, PodGroupUpdated, PodUpdated
from muster.state.views import GangStatus, Views

E = TypeVar("E", bound=Entry)

_OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")

Edit: TypeAlias = Callable[[list[Event]], list[Event]]


class Change(Struct, frozen=True):
    """One thing to do, as it is shown."""

    action: str
    text: str
    objects: tuple[str, ...] = ()
    values: Mapping[str, str] = {}
    resubmit: bool = False  # The API server refuses it on the objects that exist.
    command: str | None = None  # For a shell.


class Move(Struct, frozen=True):
    changes: tuple[Change, ...]
    edit: Edit  # The same, done to a copy.
    config: Config | None = None  # The copy's new one, if that is what changes.


class Lever(Struct, frozen=True, eq=False):
    """Moves of one kind, from the smallest at 1 to the largest at `most`."""

    at: Callable[[int], Move]
    most: int = 1
    combines: bool = True  # False if it is a sacrifice, which is offered only where it is enough.
    # How much of it these newly bound pods take, which is a good guess at how much is needed.
    taken_by: Callable[[list[Pod]], int] | None = None


def switch(change: Change, edit: Edit) -> Lever:
    return only(Move((change,), edit))


def only(move: Move, *, combines: bool = True) -> Lever:
    return Lever(lambda _: move, combines=combines)


def is_object_name(name: str) -> bool:
    """A pod may name a queue or a PodGroup that the API server would refuse to create."""
    return _OBJECT_NAME.fullmatch(name) is not None


class Case(Struct, frozen=True):
    """What waits, and the state in which planning the copy as it is has left it."""

    copy: ClusterCopy
    goal: Goal
    views: Views
    pods: list[Pod]  # Those without a node, of its gang or its Job. A PodGroup may have none.
    group: PodGroup | None
    queue: str
    status: GangStatus | None  # Of its gang, if that has pods.

    @property
    def expected(self) -> Sequence[Pod]:
        """The stand-ins for its later stages."""
        return self.status.expected if self.status else ()

    @property
    def owners(self) -> tuple[OwnerObject, ...]:
        return self.views.owners_of(self.pods[0]) if self.pods else ()

    @property
    def is_owned(self) -> bool:
        """Whether its gang comes from an owner, which then decides on its members."""
        return bool(self.pods) and self.pods[0].gang_key.dialect is Dialect.OWNER

    @property
    def job(self) -> Job | None:
        suspended = self.views.suspended.get(self.goal.unit) if self.goal.unit else None
        return suspended.source if suspended and isinstance(suspended.source, Job) else None

    @property
    def spec(self) -> GangSpec:
        if self.status:
            return self.status.spec
        stated = self.pods[0].settings if self.pods else GangSpec()
        return self.group.spec.over(stated) if self.group else stated

    @property
    def namespace(self) -> str:
        return self.pods[0].namespace if self.pods else self.goal.unit[0] if self.goal.unit else ""

    @property
    def has_fixed_template(self) -> bool:
        """Whether pods are to come from a Job that has started, whose template is immutable."""
        return bool(self.job and (self.job.evicted or self.job.has_run))

    @property
    def has_fixed_group(self) -> bool:
        """The spec of Kubernetes' own PodGroup is immutable."""
        return self.group is not None and self.group.key.dialect is Dialect.KUBERNETES

    def offer(self, change: Change, edit: Edit, *, in_place: bool = True) -> Move:
        """A change to its own objects. If they must be made anew, it loses its place in line."""
        if in_place and not self.has_fixed_template:
            return Move((change,), edit)
        text = change.text
        text = (
            text if text.startswith("Resubmit") else f"Resubmit it, and {text[0].lower()}{text[1:]}"
        )
        change = structs.replace(change, text=text, resubmit=True)
        return Move((change,), lambda objects: self._as_new(edit(objects)))

    def _as_new(self, objects: list[Event]) -> list[Event]:
        # Times of creation are in whole seconds, and it must come after all that exists.
        created = self.copy.now + 1e-3
        uids = {each.uid for each in (*self.pods, *self.owners, self.job, self.group) if each}

        def renewed(event: Event) -> Event:
            match event:
                case PodUpdated(pod) if pod.uid in uids:
                    return PodUpdated(structs.replace(pod, created=created))
                case PodGroupUpdated(group) if group.uid in uids:
                    return PodGroupUpdated(structs.replace(group, created=created))
                case EntryUpdated(Job() | OwnerObject() as entry) if entry.uid in uids:
                    return EntryUpdated(structs.replace(entry, created=created))
            return event

        return list(map(renewed, objects))

    def edit_pods(self, change: Callable[[Pod], Pod]) -> Edit:
        """Changes its pods, and the templates of its suspended Job or of its later stages."""
        uids = {pod.uid for pod in self.pods}
        template = self.edit_template(lambda each: structs.replace(each, pod=change(each.pod)))
        return lambda objects: [
            PodUpdated(change(each.pod))
            if isinstance(each, PodUpdated) and each.pod.uid in uids
            else each
            for each in template(objects)
        ]

    def edit_template(self, change: Callable[[Template], Template]) -> Edit:
        def changed(job: Job) -> Job:
            if not (job.workload and isinstance(job.workload.template, Template)):
                return job
            workload = structs.replace(job.workload, template=change(job.workload.template))
            return structs.replace(job, workload=workload)

        def with_templates(owner: OwnerObject) -> OwnerObject:
            pod_sets = {
                role: each._replace(template=change(each.template))
                for role, each in owner.pod_sets.items()
                if isinstance(each.template, Template)
            }
            return structs.replace(owner, pod_sets={**owner.pod_sets, **pod_sets})

        return (
            edit_entry(Job, self.job.key, changed)
            if self.job
            else self._edit_owners(with_templates)
        )

    def _edit_owners(self, change: Callable[[OwnerObject], OwnerObject]) -> Edit:
        edits = [edit_entry(OwnerObject, each.key, change) for each in self.owners]
        return lambda objects: reduce(lambda done, edit: edit(done), edits, objects)

    def edit_settings(self, change: Callable[[GangSpec], GangSpec]) -> Edit:
        """Changes them wherever they are stated: on its PodGroup or owners, and on every member."""
        gangs = filter(None, map(self.views.gang, {pod.gang_key for pod in self.pods}))
        uids = {*(pod.uid for pod in self.pods), *(uid for g in gangs for uid in g.members.all)}

        def of_pod(pod: Pod) -> Pod:
            member = pod.membership
            membership = member and structs.replace(member, spec=change(member.spec))
            return structs.replace(pod, settings=change(pod.settings), membership=membership)

        def of_event(event: Event) -> Event:
            match event:
                case PodUpdated(pod) if pod.uid in uids:
                    return PodUpdated(of_pod(pod))
                case PodGroupUpdated(group) if self.group and group.key == self.group.key:
                    return PodGroupUpdated(structs.replace(group, spec=change(group.spec)))
            return event

        template = self.edit_template(lambda each: structs.replace(each, pod=of_pod(each.pod)))
        owners = self._edit_owners(lambda o: structs.replace(o, settings=change(o.settings)))
        return lambda objects: list(map(of_event, owners(template(objects))))

    def state(self, settings: GangSpec) -> Edit:
        return self.edit_settings(settings.over)


def edit_entry(kind: type[E], key: str, change: Callable[[E], E]) -> Edit:
    return lambda objects: [
        EntryUpdated(change(each.entry))
        if isinstance(each, EntryUpdated) and isinstance(each.entry, kind) and each.entry.key == key
        else each
        for each in objects
    ]
