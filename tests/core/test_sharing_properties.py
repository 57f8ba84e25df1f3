"""Random teams and jobs. What must hold is worked out from the manifests alone."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from muster.model.steps import NominateNode
from muster.model.wire import timestamp
from muster.state.effects import BindPod, DeletePod, RunStep
from tests.support.core import Core
from tests.support.manifests import gang, node, queue, slice_of, sliced_node

CARD_GB = 16
PARENTS = {"org": None, "a": "org", "b": "org", "c": None}
STEP_SECONDS = 60
PLAIN_WORLDS, WORLDS_WITH_LEVERS = 60, 10


@dataclass
class Job:
    name: str
    team: str
    size: int
    quorum: int
    gb: int  # For each member. A multiple of CARD_GB stands for whole cards.
    priority: int
    seconds: int
    settings: dict
    arrives: int
    started: float | None = None
    done: bool = False
    attempts: int = 0

    def pods(self, count):
        self.attempts += count
        whole = self.gb // CARD_GB
        return gang(
            self.name,
            [whole] * count,
            quorum=self.quorum,
            first=self.attempts - count,
            settings={"queue": self.team, **self.settings},
            requests={} if whole else slice_of(self.gb),
            priority=self.priority,
        )


class World:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.cards = [chance.choice([2, 4]) for _ in range(chance.randint(2, 5))]
        self.sliced = chance.random() < 0.4
        capacity = sum(self.cards)
        self.limits = {name: chance.randint(2, capacity) for name in chance.sample([*PARENTS], 2)}
        guarantees = {name: chance.randint(0, capacity // 3) for name in "abc"}
        self.jobs = [self.random_job(f"j{number}") for number in range(chance.randint(6, 18))]
        self.core = Core(
            *(self.node(f"n{at}", count) for at, count in enumerate(self.cards)),
            *(
                queue(
                    name,
                    **({"parent": parent} if parent else {}),
                    **({"limit": self.limits[name]} if name in self.limits else {}),
                    **({"guarantee": guarantees[name]} if guarantees.get(name) else {}),
                    weight=chance.randint(1, 3),
                )
                for name, parent in PARENTS.items()
            ),
        )
        self.core.lingers = chance.random() < 0.5
        self.began = self.core.now
        self.has_levers = seed >= PLAIN_WORLDS
        self.windows = {}

    def node(self, name, cards):
        return sliced_node(name, cards, gb=CARD_GB) if self.sliced else node(name, gpus=cards)

    def random_job(self, name):
        chance = self.random
        size, seconds = chance.choice([1, 1, 2, 3, 4]), STEP_SECONDS * chance.randint(1, 25)
        declared = chance.choice([None, seconds, 2 * seconds, seconds // 2])
        return Job(
            name,
            chance.choice("abc"),
            size,
            chance.choice([size, size, chance.randint(1, size)]),
            chance.choice([16, 16, 32, 64, *([4, 8, 12] * self.sliced)]),
            chance.choice([0, 0, 1, 2]),
            seconds,
            {"max-runtime": f"{declared}s"} if declared else {},
            STEP_SECONDS * chance.randint(0, 20),
        )

    def can_fit(self, job):
        if job.gb < CARD_GB:
            places = sum(self.cards) * (CARD_GB // job.gb)
        else:
            places = sum(count // (job.gb // CARD_GB) for count in self.cards)
        limits = (self.limits.get(name, 10**6) for name in (job.team, PARENTS[job.team]))
        return places >= job.quorum and job.quorum * job.gb <= min(limits) * CARD_GB

    def members(self, job):
        pods = (name for kind, name in self.core.objects if kind == "Pod")
        return [name for name in pods if name.startswith(f"{job.name}-")]

    def terminating(self):
        pods = ((name, self.core.objects["Pod", name]) for name in self.core.bound)
        return [name for name, each in pods if "deletionTimestamp" in each["metadata"]]

    def change(self, action, *arguments):
        """Do one thing, and let the evictions that it causes finish before anything else."""
        core, seen = self.core, len(self.core.effects)
        action(*arguments)
        assert core.missed_wake_ups() == []
        while leaving := self.terminating():
            self.check_limits()
            if self.random.random() < 0.1:
                core.restart()
            core.delete("Pod", self.random.choice(leaving))
        self.check_limits()
        self.check_evictions(core.effects[seen:])
        self.check_windows(core.effects[seen:])

    def check_limits(self):
        used, bound = Counter(), self.core.bound
        for job in self.jobs:
            for name in (job.team, PARENTS[job.team]):
                used[name] += job.gb * sum(name in bound for name in self.members(job))
        assert all(used[name] <= limit * CARD_GB for name, limit in self.limits.items()), used

    def check_evictions(self, effects):
        steps = (each.step for each in effects if isinstance(each, RunStep))
        nominated = {step.name for step in steps if isinstance(step, NominateNode)}
        started = {each.pod.name for each in effects if isinstance(each, BindPod)}
        assert nominated <= started, "pods were evicted for a gang that did not start"
        assert nominated or not any(isinstance(each, DeletePod) for each in effects)
        bound = self.core.bound
        for job in self.jobs:
            running = sum(name in bound for name in self.members(job))
            assert not 0 < running < job.quorum, f"{job.name} is left below its quorum"

    def check_windows(self, effects):
        now = self.core.now
        for bind in (each for each in effects if isinstance(each, BindPod)):
            start, end = self.windows.get(bind.node, (0, 0))
            declared = bind.pod.annotations.get(
                "muster.dev/max-runtime", "14400s"
            )  # The lead time.
            assert now >= end or now + int(declared[:-1]) <= start, f"{bind.pod.name} overruns"

    def pull_lever(self):
        """No gang is ever damaged here, so a repair timeout must release none."""
        core, chance = self.core, self.random
        job, name = chance.choice(self.jobs), chance.choice([*PARENTS])
        match chance.choice(["front", "front", "budget", "repair", "window", "reload"]):
            case "front":
                front = {"namespace": "default", "name": job.name}
                core.patch("Queue", job.team, {"spec": {"front": front}})
            case "budget":
                budget = {"gpuHours": chance.choice([0, 0.5, 2]), "period": "Day"}
                core.patch("Queue", name, {"spec": {"budget": budget}})
            case "repair":
                core.patch("Queue", name, {"spec": {"repairTimeout": "1s"}})
            case "window":
                name = f"n{chance.randrange(len(self.cards))}"
                start = core.now + STEP_SECONDS * chance.randint(0, 20)
                self.windows[name] = window = start, start + STEP_SECONDS * chance.randint(1, 10)
                notes = {"muster.dev/maintenance": "/".join(map(timestamp, window))}
                core.patch("Node", name, {"metadata": {"annotations": notes}})
            case "reload":
                core.reload({"repairTimeout": "1s"})

    def play_controller(self, job):
        """Pods come back when they are evicted, and a job that was stopped starts afresh."""
        core, members = self.core, self.members(job)
        if core.bound.keys().isdisjoint(members):
            job.started = None
        elif job.started is None:
            job.started = core.now
        if job.started is not None and core.now >= job.started + job.seconds:
            job.done = True
            self.change(core.delete, "Pod", *members)
        elif len(members) < job.size:
            self.change(core.add, *job.pods(job.size - len(members)))

    def run(self, steps):
        for step in range(steps):
            for job in self.jobs:
                if not job.done and self.began + job.arrives <= self.core.now:
                    self.play_controller(job)
            if all(job.done for job in self.jobs if self.can_fit(job)):
                return
            self.change(self.core.wait, STEP_SECONDS)
            if self.random.random() < 0.01:
                self.change(self.core.restart)
            if self.has_levers and step < 60 and self.random.random() < 0.3:
                self.change(self.pull_lever)


@pytest.mark.parametrize("seed", range(PLAIN_WORLDS + WORLDS_WITH_LEVERS))
def test_limits_hold_evictions_pay_off_and_all_that_can_fit_runs(seed):
    world = World(seed)
    world.run(steps=600)
    assert [job.name for job in world.jobs if job.done != world.can_fit(job)] == []
