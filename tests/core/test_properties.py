"""Random events, in random orders, with binds answered late, wrongly or never."""

import itertools
from collections import Counter, defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from muster.framework import HoldKind
from muster.model.causes import Reason
from muster.model.wire import timestamp
from muster.state.effects import BindPod, DeletePod
from tests.support.core import Core
from tests.support.manifests import member_of, node, pod, pod_group, queue

# Each gang's quorum and further settings. c and d form a group; e and f have PodGroups.
GANGS = {
    "a": (2, {}),
    "b": (3, {"mode": "NonStrict", "wait-time": "30s"}),
    "c": (2, {"gang-group": "d", "wait-time": "30s"}),
    "d": (1, {"gang-group": "c", "wait-time": "30s"}),
    "e": (2, {"repair-timeout": "45s"}),
    "f": (2, {"mode": "NonStrict"}),
}
POD_GROUPS = {
    "e": pod_group("godel", "e", 2),
    "f": pod_group("volcano", "f", 2, minResources={"nvidia.com/gpu": "5"}),
}
NODES = {"n1": 4, "n2": 4, "n3": 2}


class CheckedCore(Core):
    """Checks each batch of binds against the guarantees, from the manifests alone."""

    def step(self):
        before = len(self.effects)
        more = super().step()
        plans = defaultdict(list)
        for effect in self.effects[before:]:
            if isinstance(effect, BindPod):
                plans[effect.plan_id].append(effect.pod.name)
        for names in plans.values():
            self.check_quorums(names)
        return more

    def check_quorums(self, names):
        sent = Counter(name.split("-")[0] for name in names)
        for gang in sent.keys() & GANGS.keys():
            assert sent[gang] + self.counted(gang, names) >= GANGS[gang][0], f"{gang} is split"
        for gang, partner in ("cd", "dc"):
            if sent[gang] and not self.counted(gang, names):
                assert sent[partner] or self.counted(partner, names), (
                    f"{gang} left {partner} behind"
                )

    def counted(self, gang, excluded):
        """Members that run, or that once succeeded."""
        alive = [
            name
            for name, each in self.live().items()
            if "deletionTimestamp" not in each["metadata"]
        ]
        counted = {*alive, *self.successes} - set(excluded)
        return sum(name.startswith(f"{gang}-") for name in counted)

    def live(self):
        pods = {name: self.objects["Pod", name] for name in self.bound}
        return {name: each for name, each in pods.items() if "phase" not in each.get("status", {})}


class Cluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.core = CheckedCore(*(node(name, gpus=gpus) for name, gpus in NODES.items()))
        self.core.successes = set()
        self.core.add(*POD_GROUPS.values())
        self.numbers = itertools.count()

    def pods(self):
        return sorted(name for kind, name in self.core.objects if kind == "Pod")

    @rule(
        gang=st.sampled_from([*GANGS, "lone"]),
        sizes=st.lists(st.integers(1, 3), min_size=1, max_size=3),
        priority=st.integers(0, 1),
        at_once=st.booleans(),
    )
    def submit(self, gang, sizes, priority, at_once):
        quorum, settings = GANGS.get(gang, (None, {}))
        keys = {f"muster.dev/{key}": value for key, value in settings.items()}
        if quorum:
            keys |= member_of("muster", gang)["annotations"]
        if quorum and gang not in POD_GROUPS:
            keys["muster.dev/min-member"] = str(quorum)
        for gpus in sizes:
            name = f"{gang}-{next(self.numbers)}"
            self.core.add(pod(name, gpus, annotations=keys, priority=priority), run=not at_once)
        self.core.run()

    @precondition(pods)
    @rule(
        data=st.data(), fate=st.sampled_from(["Succeeded", "Failed", "terminate", "delete", "jinx"])
    )
    def befall(self, data, fate):
        core, name = self.core, data.draw(st.sampled_from(self.pods()))
        if fate == "delete":
            core.delete("Pod", name)
        elif fate == "terminate":
            core.terminate(name)
        elif fate == "jinx":
            core.unbindable ^= {name}
        elif name in core.live():
            core.successes |= {name} if fate == "Succeeded" else set()
            core.set_phase(fate, name)

    @rule(name=st.sampled_from(sorted(NODES)), cordons=st.booleans())
    def change_node(self, name, cordons):
        if (manifest := self.core.objects.get(("Node", name))) is None:
            self.core.add(node(name, gpus=NODES[name]))
        elif cordons:
            self.core.patch(
                "Node", name, {"spec": {"unschedulable": not manifest["spec"]["unschedulable"]}}
            )
        else:
            self.core.delete("Node", name)

    @rule(name=st.sampled_from(sorted(POD_GROUPS)))
    def toggle_pod_group(self, name):
        if ("PodGroup", name) in self.core.objects:
            self.core.delete("PodGroup", name)
        else:
            self.core.add(POD_GROUPS[name])

    @rule(promptly=st.booleans())
    def set_pace(self, promptly):
        self.core.answers = promptly

    @precondition(lambda self: self.core.unanswered)
    @rule(data=st.data())
    def answer_one(self, data):
        at = data.draw(st.integers(0, len(self.core.unanswered) - 1))
        self.core.answer(self.core.unanswered.pop(at))

    @rule(seconds=st.sampled_from([1, 20, 100, 700]))
    def wait(self, seconds):
        self.core.wait(seconds)

    @rule(
        front=st.sampled_from([None, *GANGS]),
        hours=st.sampled_from([None, 0, 0.2]),
        timeout=st.sampled_from([None, "never", "60s"]),
        closes=st.sampled_from([None, None, *NODES]),
    )
    def pull_levers(self, front, hours, timeout, closes):
        core = self.core
        if ("Queue", "default") not in core.objects:
            core.add(queue("default"))
        spec = {
            "front": front and {"namespace": "default", "name": front},
            "budget": None if hours is None else {"gpuHours": hours, "period": "Day"},
            "repairTimeout": timeout,
        }
        core.patch("Queue", "default", {"spec": spec})
        if ("Node", closes) in core.objects:
            window = f"{timestamp(core.now + 50)}/{timestamp(core.now + 200)}"
            notes = {"muster.dev/maintenance": window}
            core.patch("Node", closes, {"metadata": {"annotations": notes}})

    @rule(config=st.sampled_from([None, None, {}, {"repairTimeout": "90s"}]))
    def restart(self, config):
        self.core.restart() if config is None else self.core.reload(config)

    @invariant()
    def no_node_is_overfull(self):
        used = Counter()
        for each in self.core.live().values():
            used[each["spec"]["nodeName"]] += gpus_of(each)
        views = self.core.state.views
        for hold in views.holds():
            plan = views.plans.get(views.gang(hold.owner).plan)
            if hold.kind is not HoldKind.RESERVATION and not (plan and plan.evicts):
                used[hold.node] += hold.pod.requests.get("nvidia.com/gpu", 0)
        assert all(used[name] <= gpus for name, gpus in NODES.items()), used

    @invariant()
    def only_gangs_are_released(self):
        released = (each for each in self.core.emitted(DeletePod) if not each.preempted)
        assert not any(each.pod.name.startswith("lone") for each in released)

    @invariant()
    def no_wake_up_is_missed(self):
        assert self.core.missed_wake_ups() == []

    def teardown(self):
        """Once faults stop no error remains, and once all objects are gone nothing does."""
        core = self.core
        core.answers = True
        core.unbindable.clear()
        while core.unanswered:
            core.answer(core.unanswered.pop())
        core.wait(1300)
        for name in self.pods():
            waits = (
                name not in core.bound
                and "deletionTimestamp" not in core.objects["Pod", name]["metadata"]
            )
            assert not waits or core.cause(name).reason is not Reason.ERROR
        while core.objects:  # A deletion may lead to evictions.
            core.delete(*next(iter(core.objects)))
        views = core.state.views
        assert (views.gangs(), views.pods, views.holds(), views.plans) == (
            [],
            {},
            [],
            {},
        )
        assert (core.state.has_work, core.state.next_deadline, core.state.next_retry) == (
            False,
            None,
            None,
        )


def gpus_of(manifest):
    return int(manifest["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])


TestCluster = Cluster.TestCase
TestCluster.settings = settings(
    max_examples=250, stateful_step_count=60, derandomize=True, deadline=None, database=None
)
