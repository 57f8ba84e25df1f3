"""Measures what `consolidate` saves and costs, in a simulated week with long-lived services.

No result depends on the machine or its load.
"""

import argparse
import heapq
import itertools
import math
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean
from typing import NamedTuple

import msgspec

from muster.cycle.run import run_to_end
from muster.framework import Framework, HoldKind
from muster.framework.config import Config
from muster.kube.wire.nodes import read_node
from muster.kube.wire.pods import read_pod
from muster.model.resources import GPU
from muster.state import effects, events
from muster.state.state import State
from tests.bench.week import CARDS, HOUR, WEEK, workload
from tests.support import manifests
from tests.support.replicas import CONSOLIDATING, replica

NODES, TEAMS, DECLARED = 40, 4, 0.7
GANG_LOAD, SERVICE_LOAD = 0.75, 0.15
GRACE_SECONDS, WARM_UP_SECONDS = 30, 300
MOST_OF_THE_IDLE_TIME = 0.5
ROW = "{:>4} {:<12} {:>10} {:>10} {:>17} {:>10} {:>6} {:>9} {:>9}"

_START = 1_800_000_000


class Result(NamedTuple):
    allocation: float  # In percent.
    mean_wait: float  # In hours, up to the end of the week.
    idle: float  # This, and all below but the moves, is in GPU-hours.
    scattered: float
    moves: int
    downtime: float
    restarted: float  # How long the moved pods had run.


def services(seed):
    """When each arrives and ends. It lives for one to seven days, and declares no run time."""
    chance, wanted = random.Random(f"services {seed}"), SERVICE_LOAD * NODES * CARDS * WEEK
    while wanted > 0:
        arrives = chance.randrange(WEEK)
        ends = arrives + chance.uniform(WEEK / 7, WEEK)
        wanted -= min(ends, WEEK) - arrives
        yield arrives, ends


class Cluster:
    """Plays the API server, the kubelets and the services' ReplicaSets."""

    def __init__(self, config):
        self._state = State(Framework(Config.parse(config)), ["muster"])
        self._now, self._serial, self._agenda = float(_START), itertools.count(), []
        self._jobs, self._replicas, self._bound_at, self._waits = {}, {}, {}, {}
        self._totals = Counter()
        for node in manifests.nodes(NODES, CARDS):
            self._apply(events.NodeUpdated(read_node(msgspec.json.encode(node))))
        self._apply(events.LeadershipGained(0))

    def play(self, jobs, lives):
        for job in jobs:
            self._at(_START + job.arrives, self._submit, job)
        for at, (arrives, ends) in enumerate(lives):
            self._at(_START + arrives, self._create_replica, f"service{at}", f"team-{at % TEAMS}")
            self._at(_START + ends, self._end_service, f"service{at}")
        end, state, totals = _START + WEEK, self._state, self._totals
        while self._now < end:
            due = self._agenda[0][0] if self._agenda else math.inf
            then, self._now = self._now, min(due, state.next_deadline or math.inf, end)
            idle, scattered = self._idle_in_reservations()
            totals["idle"] += idle * (self._now - then)
            totals["scattered"] += scattered * (self._now - then)
            totals["used"] += totals["running"] * (self._now - then)
            while self._agenda and self._agenda[0][0] <= self._now:
                _, _, action, arguments = heapq.heappop(self._agenda)
                action(*arguments)
            self._work()
        waits = (self._waits.get(job.name, WEEK - job.arrives) for job in jobs)
        return Result(
            100 * totals["used"] / (NODES * CARDS * WEEK),
            fmean(waits) / HOUR,
            totals["idle"] / HOUR,
            totals["scattered"] / HOUR,
            totals["moves"],
            totals["downtime"] / HOUR,
            totals["restarted"] / HOUR,
        )

    def _idle_in_reservations(self):
        """All of it, and the part whose gang would fit if all free GPUs came together."""
        idle, wanted, free = Counter(), Counter(), 0
        for row in self._state.views.rows:
            holds = [each for each in row.holds.values() if each.kind is HoldKind.RESERVATION]
            left = max(row.free(GPU) + sum(each.pod.requests[GPU] for each in holds), 0)
            for each in holds:
                wanted[each.owner] += each.pod.requests[GPU]
                idle[each.owner] += (taken := min(left, each.pod.requests[GPU]))
                left -= taken
            free += left
        return idle.total(), sum(idle[gang] for gang in idle if idle[gang] + free >= wanted[gang])

    def _submit(self, job):
        self._jobs[job.name] = job
        for pod in job.pods():
            self._apply(events.PodUpdated(pod))

    def _create_replica(self, service, team, down_since=None):
        manifest = replica(f"{service}-{next(self._serial)}", 1)
        manifest["metadata"] |= {"namespace": team, "uid": manifest["metadata"]["name"]}
        pod = read_pod(msgspec.json.encode(manifest))
        self._replicas[service] = pod.uid, down_since
        self._apply(events.PodUpdated(msgspec.structs.replace(pod, created=self._now)))

    def _end_service(self, service):
        self._delete(self._replicas.pop(service)[0])

    def _delete(self, uid):
        pod = self._state.views.pods[uid]
        self._totals["running"] -= pod.requests[GPU] * bool(pod.node)
        self._apply(events.PodDeleted(uid))

    def _work(self):
        state = self._state
        while (produced := state.settle(self._now)) or state.has_work:
            for effect in produced:
                self._perform(effect)
            if not produced and (attempt := state.open_attempt(self._now)):
                outcome = run_to_end(state.framework, attempt.context)
                state.close_attempt(outcome, str(next(self._serial)), self._now)

    def _perform(self, effect):
        match effect:
            case effects.RunStep(plan_id):
                self._apply(events.StepFinished(plan_id))
            case effects.BindPod(plan_id, pod, node):
                self._apply(events.BindSucceeded(plan_id, pod.uid, node))
                self._note_bound(pod)
            case effects.DeletePod(pod):
                if not effect.moved:
                    raise RuntimeError(f"{pod} was evicted, though no pod overran its max-runtime")
                self._move(self._state.views.pods[pod.uid])

    def _note_bound(self, pod):
        self._totals["running"] += pod.requests[GPU]
        if pod.deployment:
            self._bound_at[pod.uid] = self._now
            if down_since := self._replicas[pod.deployment][1]:
                self._totals["downtime"] += self._now - down_since + WARM_UP_SECONDS
        else:
            job = self._jobs[pod.gang_key.name]
            self._waits[job.name] = self._now - _START - job.arrives
            self._at(self._now + job.seconds, self._delete, pod.uid)

    def _move(self, pod):
        gone_at = self._now + GRACE_SECONDS
        self._totals.update(moves=1, restarted=self._now - self._bound_at[pod.uid])
        exiting = msgspec.structs.replace(pod, terminating=True, deleted_at=gone_at)
        self._apply(events.PodUpdated(exiting))
        self._at(gone_at, self._delete, pod.uid)
        self._create_replica(pod.deployment, pod.namespace, down_since=self._now)

    def _at(self, time, action, *arguments):
        heapq.heappush(self._agenda, (time, next(self._serial), action, arguments))

    def _apply(self, event):
        self._state.apply(event, self._now)


def play(config, seed):
    jobs = workload(seed, NODES, GANG_LOAD, DECLARED, TEAMS)
    return Cluster(config).play(jobs, services(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    seeds = parser.parse_known_args()[0].seeds  # The other options of bench-queues are not ours.
    print(f"A week on {NODES} nodes, with gangs and services of one GPU. Losses are in GPU-hours.")
    titles = "allocated", "mean wait", "idle, reserved", "scattered", "moves", "downtime", "had run"
    print(ROW.format("seed", "policy", *titles))
    configs = {"default": {}, "consolidate": {"actions": CONSOLIDATING}}
    with ProcessPoolExecutor() as pool:
        runs = {(s, name): pool.submit(play, configs[name], s) for s in seeds for name in configs}
        idle = Counter()
        for (seed, name), run in runs.items():
            allocation, wait, *rest = result = run.result()
            idle[name] += result.idle
            figures = f"{allocation:.1f}%", f"{wait:.2f} h", *(f"{each:.0f}" for each in rest)
            print(ROW.format(seed, name, *figures), flush=True)
    share = idle["consolidate"] / idle["default"]
    passed = share <= MOST_OF_THE_IDLE_TIME
    print(f"     `consolidate` leaves {share:.0%} of the idle time: {'ok' if passed else 'FAILED'}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
