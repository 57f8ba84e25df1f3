"""A seeded week of mixed gangs, played through Muster's own state, planner and plugins."""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass

import msgspec

from muster.cycle.run import run_to_end
from muster.framework import Framework
from muster.framework.config import Config
from muster.kube.wire.nodes import read_node
from muster.kube.wire.pods import read_pod
from muster.model.wire import timestamp
from muster.state import effects, events
from muster.state.state import State
from tests.support import manifests

HOUR = 3600
WEEK = 7 * 24 * HOUR
CARDS = 8
LARGE = 32 * CARDS

START = 1_800_000_000
# Members, the GPUs of each, and how many of every thousand gangs are like that.
MIX = (
    (1, 1, 450),
    (1, 2, 100),
    (1, 4, 100),
    (4, 1, 30),
    (1, 8, 120),
    (2, 8, 70),
    (4, 8, 50),
    (8, 8, 40),
    (16, 8, 20),
    (32, 8, 12),
    (64, 8, 6),
    (128, 8, 2),
)


@dataclass
class Job:
    name: str
    team: str
    members: int
    gpus_each: int
    seconds: float
    max_runtime: int | None
    arrives: float = 0.0
    starts: float | None = None
    bound: int = 0

    @property
    def gpus(self):
        return self.members * self.gpus_each

    def pods(self):
        settings = {"max-runtime": f"{self.max_runtime}s"} if self.max_runtime else {}
        created = timestamp(START + self.arrives)
        pods = manifests.gang(self.name, [self.gpus_each] * self.members, settings=settings)
        for pod in pods:
            uid = pod["metadata"]["name"]
            pod["metadata"] |= {"namespace": self.team, "uid": uid, "creationTimestamp": created}
            yield read_pod(msgspec.json.encode(pod))


def workload(seed, nodes, load, declared, teams, span=WEEK):
    """Gangs that ask for `load` of the GPU time of `span`, and arrive at random through it.

    Run times are log-normal, with a median of two hours, between ten minutes and a day. The share
    `declared` of the gangs state a `max-runtime`, of one to three times what they need.
    """
    chance, jobs, wanted = random.Random(seed), [], load * nodes * CARDS * span
    mix = [each for each in MIX if each[0] * each[1] <= nodes * CARDS // 3]
    while wanted > 0:
        [(members, gpus, _)] = chance.choices(mix, [each[2] for each in mix])
        seconds = min(max(chance.lognormvariate(math.log(2 * HOUR), 1.1), 600), 24 * HOUR)
        limit = math.ceil(seconds * chance.uniform(1, 3)) if chance.random() < declared else None
        team, arrives = f"team-{len(jobs) % teams}", chance.randrange(span)
        jobs.append(Job(f"job{len(jobs)}", team, members, gpus, seconds, limit, arrives))
        wanted -= members * gpus * seconds
    return sorted(jobs, key=lambda job: job.arrives)


class Week:
    """Sets `starts` on every job. With `in_turn`, none is submitted until the last has started."""

    def __init__(self, nodes, config, *, in_turn=False):
        self.cycles = 0
        self._state = State(Framework(Config.parse(config)), ["muster"])
        self._in_turn = in_turn
        self._now = float(START)
        self._line, self._waiting, self._endings = deque(), {}, []
        for node in manifests.nodes(nodes, CARDS):
            self._apply(events.NodeUpdated(read_node(msgspec.json.encode(node))))
        self._apply(events.LeadershipGained(0))

    def run(self, jobs):
        coming = deque(jobs)
        while coming or self._line or self._waiting:
            self._now = min(
                START + coming[0].arrives if coming else math.inf,
                self._endings[0][0] if self._endings else math.inf,
                self._state.next_deadline or math.inf,
            )
            if self._now > START + 10 * WEEK:
                raise RuntimeError(f"{len(self._waiting)} gangs never start")
            while self._endings and self._endings[0][0] <= self._now:
                self._apply(events.PodDeleted(heapq.heappop(self._endings)[1]))
            while coming and START + coming[0].arrives <= self._now:
                self._line.append(coming.popleft())
            self._work()
            while self._line and not (self._in_turn and self._waiting):
                job = self._line.popleft()
                self._waiting[job.name] = job
                for pod in job.pods():
                    self._apply(events.PodUpdated(pod))
                self._work()

    def _work(self):
        state = self._state
        while (produced := state.settle(self._now)) or state.has_work:
            for effect in produced:
                self._perform(effect)
            if not produced and (attempt := state.open_attempt(self._now)):
                self.cycles += 1
                outcome = run_to_end(state.framework, attempt.context)
                state.close_attempt(outcome, str(self.cycles), self._now)

    def _perform(self, effect):
        if isinstance(effect, effects.DeletePod):
            raise RuntimeError(f"{effect.pod} was evicted, though no pod overran its max-runtime")
        if isinstance(effect, effects.BindPod):
            job = self._waiting[effect.pod.gang_key.name]
            self._apply(events.BindSucceeded(effect.plan_id, effect.pod.uid, effect.node))
            heapq.heappush(self._endings, (self._now + job.seconds, effect.pod.uid))
            job.bound += 1
            if job.bound == job.members:
                self._waiting.pop(job.name).starts = self._now - START

    def _apply(self, event):
        self._state.apply(event, self._now)
