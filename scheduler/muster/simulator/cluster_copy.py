"""A cluster as it was at one moment, with all that its scheduler would plan by."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from msgspec import Struct, structs

from muster.framework.config import Config
from muster.kube.dialects.settings import QUEUE
from muster.model.catalog import Job, PriorityClass, Template
from muster.model.gangs import GangKey, GangSpec
from muster.model.pods import Owner, Pod
from muster.state.events import EntryUpdated, Event, PodUpdated

# Anyone may ask for two thousand million, and a copy holds every namespace's Jobs.
MOST_PODS_OF_A_JOB = 10_000


class ClusterCopy(Struct, frozen=True):
    objects: list[Event]
    config: Config
    scheduler_names: tuple[str, ...]
    now: float
    seconds_left: Callable[[], float] = lambda: math.inf  # For planning, on the real clock.
    deleted: tuple[Pod, ...] = ()  # Left out of `objects`, though claims may still name them.

    @property
    def pods(self) -> list[Pod]:
        return [event.pod for event in self.objects if isinstance(event, PodUpdated)]

    def holding(self, objects: Iterable[Event]) -> "ClusterCopy":
        return structs.replace(self, objects=list(objects))


class Goal(Struct, frozen=True):
    """It is met when one of these pods is bound or, if there are none, when a unit is admitted."""

    uids: frozenset[str]
    unit: GangKey | None = None  # A suspended Job, or a PodGroup with no pods.


def with_pods_to_come(objects: list[Event], left_out: Container[str] = ()) -> list[Event]:
    """Adds the pods that each suspended Job will have once it is admitted. `left_out` has UIDs."""
    entries = [event.entry for event in objects if isinstance(event, EntryUpdated)]
    classes = {each.key: each for each in entries if isinstance(each, PriorityClass)}
    jobs = (each for each in entries if isinstance(each, Job) and each.uid not in left_out)
    return [*objects, *(PodUpdated(pod) for job in jobs for pod in _pods_of(job, classes))]


def is_unbound(pod: Pod) -> bool:
    return not (pod.node or pod.finished or pod.terminating)


def restated(pod: Pod, settings: GangSpec) -> Pod:
    """The pod as if it stated these settings too."""
    member = pod.membership
    return structs.replace(
        pod,
        settings=settings.over(pod.settings),
        membership=member and structs.replace(member, spec=settings.over(member.spec)),
    )


def pod_from(template: Template, classes: Mapping[str, PriorityClass]) -> Pod:
    """With the priority that the API server would give it."""
    default = next((each for each in classes.values() if each.is_default), None)
    chosen = classes.get(template.priority_class, default)
    return structs.replace(
        template.pod,
        priority=chosen.value if chosen else 0,
        never_evicts=template.pod.never_evicts or bool(chosen and chosen.never_evicts),
    )


def _pods_of(job: Job, classes: dict[str, PriorityClass]) -> Iterator[Pod]:
    workload = job.workload
    if not (workload and workload.waits and isinstance(workload.template, Template)):
        return
    template = workload.template
    name = template.pod.name
    labels = {"job-name": name, "batch.kubernetes.io/job-name": name, QUEUE: workload.queue}
    pod = structs.replace(
        restated(pod_from(template, classes), GangSpec(queue=workload.queue or None)),
        created=job.created,
        labels={**template.pod.labels, **labels},
        owners=(Owner("Job", name, job.uid, controller=True),),
    )
    for index in range(min(workload.expected, MOST_PODS_OF_A_JOB)):
        yield structs.replace(pod, uid=f"{job.uid}/{index}", name=f"{name}-{index}")
