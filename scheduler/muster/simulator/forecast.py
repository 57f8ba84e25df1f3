"""Works out when each waiting workload will start, in one rehearsal of a copy of the cluster."""

from collections.abc import Callable, Iterator

from msgspec import structs

from muster.framework.config import CoordinatorConfiguration
from muster.model.catalog import BATCH_JOB, Job, PriorityClass
from muster.model.gangs import Dialect, GangSpec, Membership, PodGroup
from muster.model.owners import OwnerObject
from muster.model.pods import Pod
from muster.simulator.cluster_copy import (
    MOST_PODS_OF_A_JOB,
    ClusterCopy,
    is_unbound,
    pod_from,
    restated,
    with_pods_to_come,
)
from muster.simulator.rehearsal import Rehearsal
from muster.state import effects, events
from muster.state.views import key_of_job

_MOST_PODS_TO_COME = 20_000  # Of all suspended work together, since each takes memory.


def expected_starts(copy: ClusterCopy, has_time: Callable[[], bool]) -> dict[str, float]:
    """By the UID of each pod, Job, owner and PodGroup whose start follows from declared ends.

    `has_time` is first asked once the copy has been loaded.
    """
    config, coordinator = copy.config, copy.config.coordinator
    if coordinator.stages == CoordinatorConfiguration().stages:
        # Only a site's plugins need the periodic look at each refusal, which over days costs most.
        config = structs.replace(
            config, coordinator=structs.replace(coordinator, schedule_period="24h")
        )
    forecast = _Forecast(structs.replace(copy, config=config))
    forecast.has_time = has_time
    forecast.play_until(lambda: not (forecast.has_more_to_tell() and has_time()))
    # What starts at once on a copy waits for something that no object shows, or no longer waits.
    return {uid: at for uid, at in forecast.starts.items() if at > copy.now}


class _Forecast(Rehearsal):
    def __init__(self, copy: ClusterCopy) -> None:
        self.starts: dict[str, float] = {}
        self.has_time: Callable[[], bool] = lambda: True
        self._owner_of: dict[str, str] = {}
        self._room = _MOST_PODS_TO_COME
        self._is_blind = False  # Work was admitted whose pods are unknown, and so is what is left.
        jobs = [each for each in events.entries_in(copy.objects, Job) if each.waits]
        jobs.sort(key=_size)
        self._too_large = {job.uid for job in jobs if not self._has_room_for(job)}
        copy = copy.holding(with_pods_to_come(copy.objects, self._too_large))
        ours = (pod for pod in copy.pods if pod.scheduler_name in copy.scheduler_names)
        self._unbound = {pod.uid for pod in ours if is_unbound(pod)}
        super().__init__(copy, timed=True)
        sources = (each.source for each in self.state.views.suspended.values())
        self._pod_groups = [each for each in sources if isinstance(each, PodGroup)]

    def has_more_to_tell(self) -> bool:
        suspended = self.state.views.suspended
        admitted = [each.uid for each in self._pod_groups if each.key not in suspended]
        self.starts |= dict.fromkeys(admitted, self._now)
        return not (admitted or self._is_blind) and bool(self._unbound or suspended)

    def _has_room_for(self, job: Job) -> bool:
        if fits := _size(job) <= min(self._room, MOST_PODS_OF_A_JOB):
            self._room -= _size(job)
        return fits

    def _enter(self, event: events.Event) -> None:
        self._copy.seconds_left()  # In this call, a leader's thread gives way to the binds.
        super()._enter(event)

    def _step(self) -> bool:
        return self.has_time() and super()._step()  # One moment may retry the whole backlog.

    def _next_moment(self) -> float:
        """Between two ends the steps grow, since some gangs are retried every few seconds."""
        moment = max(super()._next_moment(), self._now + (self._now - self._last_event) / 4)
        return min(moment, self._agenda[0][0]) if self._agenda else moment

    def _perform(self, effect: effects.Effect) -> None:
        super()._perform(effect)
        match effect:
            case effects.BindPod(_, pod):
                self._unbound.discard(pod.uid)
                for uid in (pod.uid, self._owner_of.get(pod.uid, pod.owner_uid)):
                    self.starts.setdefault(uid, self._now)
            case effects.MarkJob(job) if job.kind is BATCH_JOB:
                self._is_blind |= job.uid in self._too_large
            case effects.MarkJob(job) if job.waits:
                # No operator runs here, so a gang of the owner's templates takes its place.
                self.state.apply(events.EntryDeleted(OwnerObject, job.key), self._now)
                self._is_blind |= not self._has_room_for(job)
                for pod in () if self._is_blind else self._gang_for(job):
                    self._unbound.add(pod.uid)
                    self._owner_of[pod.uid] = job.uid
                    self._add_pod(pod, self._now)

    def _gang_for(self, job: Job) -> Iterator[Pod]:
        assert job.workload is not None
        pod_sets, classes = job.workload.pod_sets, self.state.views.catalog.of(PriorityClass)
        size = GangSpec(min_member=sum(needed for _, needed, _ in pod_sets))
        member = Membership(Dialect.MUSTER, key_of_job(job.key).name)  # So it keeps its place.
        for number, (template, needed, _) in enumerate(pod_sets):
            pod = structs.replace(pod_from(template, classes), membership=member, problem=None)
            pod = restated(pod, size.over(job.workload.settings))
            for index in range(needed):
                name = f"{job.uid}-{number}-{index}"
                yield structs.replace(pod, uid=name, name=name, created=job.created)


def _size(job: Job) -> int:
    return job.workload.expected if job.workload else 0
