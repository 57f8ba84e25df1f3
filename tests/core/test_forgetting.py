"""No table keeps a name for ever, on a leader or on a standby, when no name comes twice."""

import itertools
from random import Random

import msgspec
import pytest

from muster.cycle.run import run_cycle
from muster.framework import Framework
from muster.runtime import clock, eviction_history
from muster.runtime.eviction_history import EvictionHistory
from muster.runtime.metrics import Metrics
from muster.runtime.recorder import Recorder
from muster.runtime.status.overview import OverviewCache
from muster.runtime.traces import history
from muster.runtime.traces.detail import Detail, decision_of
from muster.runtime.traces.tracer import Tracer
from muster.state import effects
from muster.state.binding import evicted
from muster.state.state import State
from muster_plugins.packing import mix
from tests.support.claims import (
    Claiming,
    claim,
    claim_template,
    device_nodes,
    from_template,
    wanted,
)
from tests.support.jobs import Admitting
from tests.support.manifests import (
    APIS,
    gang,
    member_of,
    node,
    owned_by,
    pod,
    pod_group,
    queue,
    queued_job,
    resource_quota,
    slice_of,
    sliced_node,
)
from tests.support.memory import holders
from tests.support.operators import job_set, role
from tests.support.owned import jobs_of
from tests.support.replicas import consolidating
from tests.support.workloads import disruption_budget

DAY = 86400
# GPU time is kept by name for years. Tests of the meter hold these to their bounds.
GPU_TIME = {"Meter.counted", "Overview.counted", "UsageHistory.buckets"}
# These have a bound, or are swept at their next use, so an old name may stay until others come.
CACHES = {
    "Recent._items",
    "Vocabulary.codes",
    "TopologyKeys._known",
    "Moves._moves",
    "Releases._sent",
}


def fail(error):
    raise error


class Written:
    """In place of the writer of `muster-status`."""

    def put(self, section, namespace):
        section.text(namespace, None)
        section.done(namespace)


class Replicas(Claiming, Admitting):
    """A leader with the parts of the service that do no I/O, and a standby that only watches."""

    def restart(self, state=None):
        self.standby = State(Framework(self._config.with_gangs_from_owners()), ("muster",))
        super().restart(state)
        self.metrics, self.detail = Metrics(self.state), Detail()
        self.metrics.lag.offer = lambda bind: None  # Its task would let go of the bind.
        self.recorder = Recorder(Tracer(), self.metrics, self.framework.stopwatch)
        self.evictions, self.overviews = EvictionHistory(Written()), OverviewCache(self.state)

    @property
    def parts(self):
        return self.state, self.recorder, self.evictions, self.overviews, self.detail

    async def serve(self):
        """What the page, Prometheus and the stores of usage ask for."""
        self.metrics.exposition(await self.overviews.recent(for_page=True), {})
        self.state.views.usage_history()
        self.state.views.meter.history(self.now)

    def delete(self, kind, *names, run=True):
        for manifest in (self.objects[kind, name] for name in names):
            metadata = manifest["metadata"]
            identity = metadata.get("namespace", ""), metadata["name"], metadata["uid"]
            self.standby.apply(self._kind(manifest).removed(*identity), self.now)
        super().delete(kind, *names, run=run)

    def step(self):
        self.standby.settle(self.now)
        for effect in (produced := self.state.settle(self.now)):
            self._perform(effect)
        if produced or not self.state.has_work:
            return bool(produced) or self._control()
        if attempt := self.state.open_attempt(self.now):
            self._cycle(attempt)
        return True

    def _cycle(self, attempt):
        scorecard, plan_id = self.detail.scorecard(attempt), f"{attempt.gang}-{next(self._serial)}"
        cycle = run_cycle(self.framework, attempt.context, fail, scorecard)
        try:
            while True:
                next(cycle)
        except StopIteration as finished:
            proposed = finished.value
        decision = decision_of(attempt, proposed, scorecard, self.state.views)
        outcome = self.state.close_attempt(proposed, plan_id, self.now)
        self.recorder.cycle_closed(
            plan_id, attempt, outcome, 0, 0, overruled=outcome is not proposed, decision=decision
        )

    def _perform(self, effect):
        match effect:
            case effects.AbandonPlan(plan_id, cause):
                self.recorder.plan_abandoned(plan_id, cause)
            case effects.RecordWait():
                self.recorder.gang_held_back(effect)
            case effects.RecordEviction(eviction, pods):
                self.recorder.gang_evicted(eviction.cause, pods)
                self.evictions.add(eviction)
        super()._perform(effect)

    def _bind(self, effect):
        super()._bind(effect)
        self.recorder.bind_ended(effect, 0, None)

    def _announce(self, manifest):
        super()._announce(manifest)
        self.standby.apply(self._kind(manifest).updated(msgspec.json.encode(manifest)), self.now)


def work(name, team, random):
    """One workload, of any kind."""
    choose, labels = random.choice, {"muster.dev/queue": team, "app": name}
    options = {"labels": labels, "priority": choose([0, 10, 20])}
    gpus = [choose([1, 2, 4])] * choose([2, 3])
    selector = {"labelSelector": {"matchLabels": {"app": name}}}
    term = selector | {"topologyKey": "kubernetes.io/hostname"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    spread = term | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    member = member_of(dialect := choose(list(APIS)), name)
    member["labels"] = labels | member.get("labels", {})
    group = {"gang-group": f"{name}a,{name}b"}
    owner = job_set(name, role("main", 2, pod("", 1, **options)), metadata={"uid": name})
    return choose(
        [
            [pod(name, gpus[0], **options)],
            [pod(name, 2, metadata=owned_by("ReplicaSet", name), **options)],
            [pod(name, requests=slice_of(8), **options)],
            [pod(name, 1, nodeSelector={"pool": name}, **options)],
            [pod(name, 1, labels={"muster.dev/queue": name})],
            [pod(name, 1, scheduler="other", nodeName=f"{name}-missing")],
            gang(name, gpus, **options),
            gang(name, gpus, quorum=4, **options),
            gang(name, gpus, settings={"repair-timeout": "20s", "max-runtime": "1m"}, **options),
            gang(name, gpus, settings={"required-topology": "kubernetes.io/hostname"}, **options),
            [*gang(name, gpus, affinity=apart, **options), disruption_budget(1, name, app=name)],
            gang(name, gpus, topologySpreadConstraints=[spread], **options),
            [each for n in "ab" for each in gang(name + n, [1, 1], settings=group, **options)],
            [pod_group(dialect, name, 2), *(pod(f"{name}-{n}", 1, **member) for n in range(2))],
            [queued_job(name, team, pod("", 1, priority=options["priority"]), 2)],
            [owner, *jobs_of(owner)],
        ]
    )


def claims(name, team):
    """The core's claim controller knows only the namespace `default`."""
    shared = {"resourceClaims": [{"name": "gpu", "resourceClaimName": name}]}
    labels = {"muster.dev/queue": team}
    members = gang(name, [0, 0], labels=labels, **from_template(name))
    return [claim_template(name, wanted(2)), claim(name), *members, pod(name, **shared)]


async def live_a_round(core, prefix, random):
    """Namespaces, Queues and a node come, are used by work that meets every fate, and go."""
    before, serial = set(core.objects), itertools.count()
    teams, namespaces = ([f"{prefix}{word}{n}" for n in "ab"] for word in ("queue", "namespace"))

    def add(manifests, namespace=None):
        for each in manifests:
            each["metadata"] |= {"namespace": namespace} if namespace else {}
            each["metadata"].setdefault("uid", f"{prefix}uid{next(serial)}")
        core.add(*manifests)

    def some(kind):
        names = [name for each, name in core.objects if each == kind and prefix in name]
        return random.sample(names, min(len(names), 1))

    budget = {"gpuHours": 0.01, "period": "Day"}
    add([queue(teams[0], guarantee=6, budget=budget), node(f"{prefix}node", gpus=4)])
    add([queue(teams[1], limit=12, reclaim="FairShare", movable=True, parent="all")])
    add([resource_quota(f"{prefix}quota", 12)], namespaces[0])
    add(claims(f"{prefix}claim", teams[0]))
    for _ in range(12):
        name, team, namespace = f"{prefix}{next(serial)}", *map(random.choice, (teams, namespaces))
        core.lingers = random.random() < 0.3
        add(work(name, team, random), namespace)
        core.patch("Queue", team, {"spec": {"front": {"namespace": namespace, "name": name}}})
        match random.randrange(5):
            case 0:
                core.delete("Pod", *some("Pod"))
            case 1:
                core.set_phase(random.choice(["Succeeded", "Failed"]), *some("Pod"))
            case 2:
                core.unbindable = set(some("Pod"))
        core.wait(random.choice([0, 1, 15]))
    await core.serve()
    left = sorted(core.objects.keys() - before)
    for kind, name in random.sample(left, len(left)):
        if (kind, name) in core.objects:
            core.delete(kind, name, run=random.random() < 0.3)
    core.wait(60)
    core.delete("ResourceClaim", *core.all_of("ResourceClaim"))


@pytest.fixture
def core(monkeypatch):
    """Its stores of recent things are small, so that a few rounds fill them."""
    monkeypatch.setattr(history, "BYTES_IN_ALL", 20_000)
    monkeypatch.setattr(eviction_history, "_MOST_RECENT", 2)
    monkeypatch.setattr(evicted, "_REMEMBERED_GANGS", 2)
    monkeypatch.setattr(mix, "_REMEMBERED_PODS", 10)
    nodes = node("whole", gpus=8), sliced_node("sliced", 2), *device_nodes(1, 4)
    core = Replicas(queue("all"), *nodes, config=consolidating(), gangs_from_owners=True)
    monkeypatch.setattr(clock, "now", lambda: core.now)
    return core


async def test_no_table_keeps_the_names_of_what_has_long_gone(core):
    random = Random(1)
    for era, rounds in (("old", 10), ("new", 4)):
        for number in range(rounds):
            await live_a_round(core, f"{era}-{number}-", random)
            core.wait(20 * DAY)  # Past use fades.
        if era == "old":
            assert holders(core.parts, "old-").keys() > {"History._cycles"}
    for replica in (core.parts, core.standby):
        assert holders(replica, "old-", besides=GPU_TIME | CACHES) == {}
