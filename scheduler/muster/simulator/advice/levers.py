"""What a suggestion is made of, and the facts that every kind of lever starts from."""

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

from msgspec import Struct, structs

from muster.model.catalog import Entry, Job, Template
from muster.model.gangs import GangSpec, PodGroup
from muster.model.owners import OwnerObject
from muster.model.pods import Pod
from muster.simulator.cluster_copy import ClusterCopy, Goal
from muster.state.events import EntryUpdated, Event, PodGroupUpdated, PodUpdated
from muster.state.views import Views

E = TypeVar("E", bound=Entry)

Edit: TypeAlias = Callable[[list[Event]], list[Event]]


class Change(Struct, frozen=True):
    """One thing to do, as it is shown."""

    action: str
    text: str
    objects: tuple[str, ...] = ()
    values: Mapping[str, str] = {}


class Move(Struct, frozen=True):
    changes: tuple[Change, ...]
    edit: Edit  # The same, done to a copy.


class Lever(Struct, frozen=True, eq=False):
    """Moves of one kind, from the smallest at 1 to the largest at `most`."""

    at: Callable[[int], Move]
    most: int = 1
    combines: bool = True  # False if it is a sacrifice, which is offered only where it is enough.


def switch(change: Change, edit: Edit) -> Lever:
    return Lever(lambda _: Move((change,), edit))


class Case(Struct, frozen=True):
    """What waits, and the state in which planning the copy as it is has left it."""

    copy: ClusterCopy
    goal: Goal
    views: Views
    pods: list[Pod]  # Those without a node, of its gang or its Job. A PodGroup may have none.
    group: PodGroup | None
    queue: str

    @property
    def job(self) -> Job | None:
        suspended = self.views.suspended.get(self.goal.unit) if self.goal.unit else None
        return suspended.source if suspended and isinstance(suspended.source, Job) else None

    @property
    def spec(self) -> GangSpec:
        stated = self.pods[0].settings if self.pods else GangSpec()
        return self.group.spec.over(stated) if self.group else stated

    def edit_pods(self, change: Callable[[Pod], Pod]) -> Edit:
        """Changes its pods, and the template that a suspended Job is admitted by."""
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

        return edit_entry(Job, self.job.key, changed) if self.job else lambda objects: objects

    def edit_settings(self, change: Callable[[GangSpec], GangSpec]) -> Edit:
        """Changes them wherever they are stated: on its PodGroup or owners, and every member."""
        gangs = {pod.gang_key for pod in self.pods}
        owners = {owner.key for pod in self.pods[:1] for owner in self.views.owners_of(pod)}

        def of_pod(pod: Pod) -> Pod:
            member = pod.membership
            membership = member and structs.replace(member, spec=change(member.spec))
            return structs.replace(pod, settings=change(pod.settings), membership=membership)

        def of_event(event: Event) -> Event:
            match event:
                case PodUpdated(pod) if pod.gang_key in gangs:
                    return PodUpdated(of_pod(pod))
                case PodGroupUpdated(group) if self.group and group.key == self.group.key:
                    return PodGroupUpdated(structs.replace(group, spec=change(group.spec)))
                case EntryUpdated(OwnerObject() as owner) if owner.key in owners:
                    return EntryUpdated(structs.replace(owner, settings=change(owner.settings)))
            return event

        template = self.edit_template(lambda each: structs.replace(each, pod=of_pod(each.pod)))
        return lambda objects: list(map(of_event, template(objects)))

    def state(self, settings: GangSpec) -> Edit:
        return self.edit_settings(settings.over)


def edit_entry(kind: type[E], key: str, change: Callable[[E], E]) -> Edit:
    return lambda objects: [
        EntryUpdated(change(each.entry))
        if isinstance(each, EntryUpdated) and isinstance(each.entry, kind) and each.entry.key == key
        else each
        for each in objects
    ]
