"""Plays seeded scenarios on the core, before the oracle.

`python -m tests.oracle.run FIRST COUNT` plays more than the test does, and prints the failures.
"""

import sys
import traceback
from collections import Counter

from muster.model.steps import NominateNode
from muster.state.effects import BindPod, DeletePod, RecordRetry, RunStep
from tests.oracle.judge import Fault, Judge
from tests.oracle.scenarios import Scenario
from tests.support.core import Core

# The periodic retries of an idle hour would cost more than all the rest, so the timers are short.
TIMERS = [
    {"name": "allocate", "arguments": {"maxHoldTime": "2m"}},
    {"name": "reclaim", "arguments": {"notice": "1m"}},
    {"name": "reserve", "arguments": {"stallTime": "1m"}},
]
REST_SECONDS = 300
MOST_ROUNDS = 20


class Watched(Core):
    """Tells the judge of each bind and each eviction, in order."""

    def __init__(self, judge, *manifests, **options):
        self._judge, self._victims, self._nominations = judge, [], {}
        super().__init__(*manifests, **options)
        self.lingers = True  # So that the run decides when a victim goes.

    def step(self):
        seen = len(self.effects)
        busy = super().step()
        for effect in self.effects[seen:]:
            self._note(effect)
        if len(self.effects) == seen:  # All writes of the last plan are done.
            self._close_plan()
        return busy

    def _note(self, effect):
        if isinstance(effect, BindPod):
            self._close_plan()
            cards = effect.annotations.get("muster.dev/gpu")
            self._judge.was_bound(effect.pod.name, effect.node, cards)
        elif isinstance(effect, DeletePod):
            self._victims.append(effect.pod.name)
        elif isinstance(effect, RecordRetry) and effect.succeeded:
            self._judge.fault(Fault.ASLEEP, effect.gang.name)
        elif isinstance(effect, RunStep) and isinstance(step := effect.step, NominateNode):
            self._nominations |= {step.name: step.node} if step.node else {}

    def _close_plan(self):
        if self._victims or self._nominations:
            self._judge.evicted(self._victims, self._nominations)
            self._victims, self._nominations = [], {}


class Run:
    def __init__(self, seed):
        self.seed, self.scenario = seed, (scenario := Scenario(seed))
        self.chance = scenario.chance
        reserves, share_cards = scenario.reserves, scenario.share_cards
        self.judge = Judge(
            scenario.nodes, scenario.queues, reserves=reserves, share_cards=share_cards
        )
        config = {
            "actions": "allocate, reclaim, preempt" + ", reserve" * reserves,
            "configurations": TIMERS if reserves else TIMERS[:-1],
            "plugins": {"cards": {"arguments": {"shareAcrossQueues": share_cards}}},
        }
        shown = map(self.shown, (*scenario.nodes, *scenario.queues))
        self.core = Watched(self.judge, *shown, config=config)
        self.tell = self.judge.story.append
        self.present = []

    def shown(self, manifest):
        """What the scheduler sees of an object. A planted bug changes that."""
        return manifest

    def play(self):
        try:
            self._play()
        except Exception:
            self.judge.fault(Fault.CRASH, traceback.format_exc(limit=-4))
        return self

    def _play(self):
        chance, coming = self.chance, [*self.scenario.workloads]
        while coming and not self.judge.faults:
            count = chance.choice([1, 1, 1, 2, 3])
            self.arrive(coming[:count])
            coming = coming[count:]
            if self.scenario.lingers and self.leaving() and chance.random() < 0.6:
                if chance.random() < 0.2:
                    self.tell("the scheduler restarts")
                    self.core.restart()
                self.create([each for each in self.present if each.is_plain])
                self.arrive(coming[:1])
                coming = coming[1:]
            self.settle()
            if chance.random() < 0.15:
                self.end(chance.choice(self.present))
            self.core.wait(10)
            self.settle()
            if not coming or chance.random() < 0.1:
                self.rest()

    def arrive(self, workloads):
        for each in workloads:
            self.tell(f"{each} arrives" + " in a batch" * (len(workloads) > 1))
        self.present += workloads
        self.judge.demand_changed()
        self.create(workloads)

    def end(self, workload):
        self.tell(f"{workload.name} ends")
        self.present.remove(workload)
        self.judge.demand_changed()
        self.judge.owed -= {self.judge.pods[name] for name in workload.pods.values()}
        self.remove(*workload.pods.values())

    def create(self, workloads):
        def exists(name):
            return name in self.judge.pods and name not in leaving

        leaving = self.leaving()
        pods = [pod for each in workloads for pod in each.missing_pods(exists)]
        for pod in pods:
            self.judge.created(pod)
        if pods:
            self.tell(f"  created: {', '.join(pod['metadata']['name'] for pod in pods)}")
            self.core.add(*map(self.shown, pods))
        return pods

    def remove(self, *names):
        for name in names:
            self.judge.removed(name)
        self.core.delete("Pod", *names)

    def leaving(self):
        return sorted(pod.name for pod in self.judge.terminating)

    def settle(self):
        """Let victims exit and their owners replace them, until that causes no more evictions."""
        for _ in range(MOST_ROUNDS):
            while leaving := self.leaving():
                names = [self.chance.choice(leaving)] if self.scenario.lingers else leaving
                self.tell(f"  gone: {', '.join(names)}")
                self.remove(*names)
            if not self.create(self.present):
                return
        self.judge.fault(Fault.IN_TURN, "the evictions never end")

    def rest(self):
        self.tell("time passes")
        for _ in range(MOST_ROUNDS):
            self.core.missed_wake_ups()  # The judge hears of each, as of any periodic retry.
            self.settle()
            if self.judge.faults:
                return
            if self._stays_quiet():
                self.judge.at_rest()
                return
        self.judge.fault(Fault.IN_TURN, "the cluster never comes to rest")

    def _stays_quiet(self):
        core, told = self.core, len(self.judge.story)
        end = core.now + REST_SECONDS
        while core.now < end and len(self.judge.story) == told:
            core.wait(min(core.state.next_deadline or end, end) - core.now)
        return len(self.judge.story) == told

    def __str__(self):
        return "\n".join([f"seed {self.seed}: {self.scenario}", *self.judge.story])


def play(seeds):
    """The runs that went wrong, the shortest first, and a count of what all of them held."""
    failed, seen = [], Counter()
    for seed in seeds:
        run = Run(seed).play()
        seen += run.judge.seen
        failed += [run] * bool(run.judge.faults)
    return sorted(failed, key=lambda run: len(run.judge.story)), seen


def main(first, count):
    failed, seen = play(range(first, first + count))
    for fault in Fault:
        if runs := [run for run in failed if run.judge.faults[0] is fault]:
            print(f"{runs[0]}\n\n{fault.value}: seeds {[run.seed for run in runs]}\n")
    print(f"{len(failed)} of {count} scenarios failed. They held: {dict(seen)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
