"""Drives the I/O-free core with manifests, in place of an API server, and audits it as it goes."""

import copy
import itertools
from collections import Counter

import msgspec

from muster.cycle.run import run_to_end
from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.wire.job_patches import suspension_patch
from muster.model.resources import total
from muster.model.steps import AdvertiseSlices, NominateNode
from muster.model.wire import timestamp
from muster.state import effects, events
from muster.state.state import State

_MOST_CYCLES_AT_ONCE = 3_000


class Core:
    """Objects are known by kind and name. Outside `default`, a name is "namespace/name"."""

    def __init__(
        self, *manifests, config=None, scheduler_names=("muster",), gangs_from_owners=False
    ):
        self.now = 1_700_000_000.0
        self.objects = {}
        self.effects = []
        self.tried = []  # The gang of each cycle, by name.
        self.unbindable = set()  # Pods whose binds fail.
        self.lingers = False  # Whether deleted pods stay Terminating until the test deletes them.
        self.answers = True  # If not, binds and steps pile up in `unanswered`.
        self.unanswered = []
        self.agents_run = self.kubelets_run = self.job_controller_runs = True
        self._config = Config.parse(config or {})
        self.gangs_from_owners = gangs_from_owners  # Takes effect at a restart.
        self._scheduler_names = scheduler_names
        self._serial = itertools.count(1)
        self.restart()
        self.add(*manifests)

    def reload(self, config):
        """The same leader, with another config."""
        self.state.apply(events.LeadershipLost(reloading=True), self.now)
        self._config = Config.parse(config)
        self.restart(self.state)

    def restart(self, state=None):
        """A new leader, which knows only what the objects say."""
        config = self._config
        self.framework = Framework(
            config.with_gangs_from_owners() if self.gangs_from_owners else config
        )
        self._kinds = kinds.by_type((*kinds.watched(self.framework), kinds.PROVISIONING_REQUEST))
        self.state = state or State(self.framework, self._scheduler_names)
        if state:
            state.apply(events.ConfigChanged(self.framework), self.now)
        self.unanswered = []
        for manifest in self.objects.values():
            if (manifest["apiVersion"], manifest["kind"]) in self._kinds:  # Owners need the flag.
                self._announce(manifest)
        self._epoch = self._epoch if state else next(self._serial)
        self.state.apply(events.LeadershipGained(self._epoch), self.now)
        self.run()

    def add(self, *manifests, run=True):
        for manifest in map(copy.deepcopy, manifests):
            metadata = manifest["metadata"]
            if self._kind(manifest).namespaced:
                metadata.setdefault("namespace", "default")
            metadata.setdefault("uid", f"uid-{next(self._serial)}")
            metadata.setdefault("creationTimestamp", timestamp(self.now))
            key = manifest["kind"], _name(metadata.get("namespace"), metadata["name"])
            assert key not in self.objects, f"{key} exists"
            self.objects[key] = manifest
            self._announce(manifest)
        if run:
            self.run()

    def add_in_turn(self, *manifests):
        for manifest in manifests:
            self.add(manifest)

    def patch(self, kind, name, patch, *, run=True):
        manifest = self.objects[kind, name]
        spec = copy.deepcopy(manifest["spec"]) if kind == "Job" else None
        _merge(manifest, patch)
        if spec and spec != manifest["spec"]:
            manifest["metadata"]["generation"] = manifest["metadata"].get("generation", 0) + 1
        self._announce(self.objects[kind, name])
        if run:
            self.run()

    def delete(self, kind, *names, run=True):
        for name in names:
            manifest = self.objects.pop((kind, name))
            metadata = manifest["metadata"]
            identity = metadata.get("namespace", ""), metadata["name"], metadata["uid"]
            self.state.apply(self._kind(manifest).removed(*identity), self.now)
        if run:
            self.run()

    def set_phase(self, phase, *names):
        for name in names:
            self.patch("Pod", name, {"status": {"phase": phase}})

    def terminate(self, name, seconds=30, *, run=True):
        """As in Kubernetes, a second delete can only bring the end forward."""
        ending = timestamp(self.now + seconds)
        ending = min(ending, self.objects["Pod", name]["metadata"].get("deletionTimestamp", ending))
        self.patch("Pod", name, {"metadata": {"deletionTimestamp": ending}}, run=run)

    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.state.next_deadline) is not None and deadline <= end:
            self.now = max(self.now, deadline)
            self.run()
        self.now = end
        self.run()

    def missed_wake_ups(self):
        """Give every parked gang its periodic retry now. Returns those that it starts."""
        seen = len(self.effects)
        for _ in [gang for gang in self.state.views.gangs() if gang.members.pending]:
            if self.state.next_retry is not None:
                self.state.apply(events.RetryDue(), self.now)
                self.run()
        retries = (each for each in self.effects[seen:] if isinstance(each, effects.RecordRetry))
        return [each.gang.name for each in retries if each.succeeded]

    @property
    def bound(self):
        """The node of each pod that has one."""
        pods = ((name, each) for (kind, name), each in self.objects.items() if kind == "Pod")
        return {name: each["spec"]["nodeName"] for name, each in pods if "nodeName" in each["spec"]}

    def cards(self, name):
        return self.objects["Pod", name]["metadata"]["annotations"].get("muster.dev/gpu")

    def cause(self, name):
        waiting = self.state.views.waiting(self.objects["Pod", name]["metadata"]["uid"])
        return waiting and waiting[1]

    def emitted(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    @property
    def released(self):
        pods = [effect.pod for effect in self.emitted(effects.DeletePod)]
        pods += [pod for effect in self.emitted(effects.SuspendJob) for pod in effect.pods]
        return [pod.name for pod in pods]

    def run(self):
        """Do all that can be done without time passing."""
        for _ in range(_MOST_CYCLES_AT_ONCE):
            if not self.step():
                self.audit()
                return
        raise AssertionError("the core never comes to rest")

    def step(self):
        if produced := self.state.settle(self.now):
            self.effects += produced
            for effect in produced:
                self._perform(effect)
        elif not self.state.has_work:
            return False
        elif attempt := self.state.open_attempt(self.now):
            self.tried.append(attempt.gang.name)
            outcome = run_to_end(self.framework, attempt.context)
            self.state.close_attempt(outcome, f"plan-{next(self._serial)}", self.now)
        return True

    def answer(self, effect, *, run=True):
        """Play the API server's part for a bind or a step."""
        if isinstance(effect, effects.RunStep):
            if isinstance(step := effect.step, AdvertiseSlices) and self.agents_run:
                offer = {"status": {"allocatable": {step.resource: "48"}}}
                self.patch("Node", step.node, offer, run=False)
            if isinstance(step, NominateNode) and self.state.views.pods.get(step.uid):
                nominated = {"status": {"nominatedNodeName": step.node}}
                self.patch("Pod", _name(step.namespace, step.name), nominated, run=False)
            self.state.apply(events.StepFinished(effect.plan_id), self.now)
        elif self.state.wants_bind(effect.plan_id, effect.pod.uid):
            self._bind(effect)
        if run:
            self.run()

    def audit(self):
        """The ledger is what the objects and the holds add up to."""
        views = self.state.views
        charges = [(pod, pod.node) for pod in views.pods.values() if pod.node and not pod.finished]
        charges += [(hold.pod, hold.node) for hold in views.holds()]
        for row in views.rows:
            expected = [pod for pod, node in charges if node == row.node.name]
            assert Counter(pod.uid for pod in row.pods) == Counter(pod.uid for pod in expected)
            assert {*row.holds} == {each.pod.uid for each in views.holds()} & {
                p.uid for p in expected
            }
            assert row.requested == total(pod.requests for pod in expected)
        charged = {uid for pod, _ in charges for uid in views.accounts.charges(pod.queue)}
        assert charged == {pod.uid for pod, _ in charges if pod.queue and self.now < pod.overdue_at}
        assert all(hold.expires > self.now for hold in views.holds())

    def _perform(self, effect):
        if isinstance(effect, effects.DeletePod):
            self._remove(effect.pod, effect.grace_seconds)
        elif isinstance(effect, effects.SuspendJob):
            self._suspend(effect.job)
        elif isinstance(effect, effects.AnnotatePod):
            name = _name(effect.pod.namespace, effect.pod.name)
            self.patch("Pod", name, {"metadata": {"annotations": effect.annotations}}, run=False)
        elif isinstance(effect, effects.BindPod | effects.RunStep):
            if self.answers:
                self.answer(effect, run=False)
            else:
                self.unanswered.append(effect)

    def _remove(self, pod, grace_seconds=None):
        name = _name(pod.namespace, pod.name)
        if self.lingers:
            self.terminate(name, grace_seconds or pod.grace_seconds, run=False)
        else:
            self.delete("Pod", name, run=False)

    def _suspend(self, job):
        name = _name(*job.key.split("/"))
        self.patch(
            "Job", name, suspension_patch(msgspec.json.encode(self.objects["Job", name])), run=False
        )
        pods = [pod for pod in self.state.views.pods.values() if pod.owner_uid == job.uid]
        for pod in pods if self.job_controller_runs else ():
            if not (pod.finished or pod.terminating):
                self._remove(pod)

    def _bind(self, effect):
        pod = effect.pod
        name = _name(pod.namespace, pod.name)
        if name in self.unbindable:
            self.state.apply(events.BindFailed(effect.plan_id, pod.uid, "500 broken"), self.now)
        else:
            self.state.apply(events.BindSucceeded(effect.plan_id, pod.uid, effect.node), self.now)
            bound = {
                "metadata": {"annotations": effect.annotations},
                "spec": {"nodeName": effect.node},
            }
            self.patch("Pod", name, bound, run=False)
            if self.kubelets_run and pod.cards:
                self.patch("Pod", name, {"status": {"startTime": timestamp(self.now)}}, run=False)

    def _announce(self, manifest):
        manifest["metadata"]["resourceVersion"] = str(next(self._serial))
        self.state.apply(self._kind(manifest).updated(msgspec.json.encode(manifest)), self.now)

    def _kind(self, manifest):
        return self._kinds[manifest["apiVersion"], manifest["kind"]]


def _name(namespace, name):
    return name if namespace in (None, "", "default") else f"{namespace}/{name}"


def _merge(target, patch):
    for key, value in patch.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(value, dict):
            _merge(target.setdefault(key, {}), value)
        else:
            target[key] = value
