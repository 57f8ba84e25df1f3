"""A scheduler that a module's tests share, and what a user can see of its gangs."""

import copy
import json
import secrets
from functools import cache
from pathlib import Path

import yaml

from tests.support.manifests import APIS, node, pod
from tests.support.service import Service
from tests.support.waiting import eventually, eventually_passes

SUMMARIES = "/apis/v1/plugins/Coscheduling"

_DEFINITIONS = Path(__file__).parents[2] / "charts/muster/podgroups"
_PROBE = "probe"


@cache
def _definitions():
    documents = (yaml.safe_load(path.read_text()) for path in _DEFINITIONS.glob("*.yaml"))
    return {each["spec"]["group"]: each for each in documents}


def definition(dialect):
    """The chart's CustomResourceDefinition of a dialect's PodGroup."""
    return copy.deepcopy(_definitions()[APIS[dialect].partition("/")[0]])


def kind_of(dialect):
    return f"{APIS[dialect]}/PodGroup"


def priority_class(name, value):
    header = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return header | {"metadata": {"name": name}, "value": value}


def condition_of(manifest, kind):
    conditions = manifest["status"].get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


class Scheduler:
    """A `muster run` that outlives a test, since one takes longer to start than most tests do."""

    def __init__(self, plane, names, *args):
        self.service = None
        self._plane = plane
        self._args = ["--no-leader-elect", *args, *(f"--scheduler-name={name}" for name in names)]

    async def start(self, cluster):
        """Unless it is running, start it on a cluster that serves every dialect."""
        if self.service:
            return
        for dialect in APIS:
            manifest = definition(dialect)
            if not await cluster.get(manifest["kind"], manifest["metadata"]["name"]):
                await cluster.create(manifest)
        for dialect in APIS:
            await cluster.path(kind_of(dialect))
        self.service = Service(self._plane.workspace, self._plane.kubeconfig, *self._args)
        await self.service.ready()

    def kill(self):
        if self.service:
            self.service.kill()
            self.service = None


class Gangs:
    """Pods are named by prefix: "g" is the pod g, or the pods g-0, g-1 and so on."""

    def __init__(self, cluster, scheduler_name="muster"):
        self._cluster = cluster
        self._scheduler_name = scheduler_name

    async def add_nodes(self, manifests):
        """Return once the scheduler knows these nodes, and has forgotten any earlier ones."""
        await self._cluster.create_all(manifests)
        name = f"{_PROBE}-{secrets.token_hex(4)}"
        taint = {"key": _PROBE, "effect": "NoSchedule"}
        await self._cluster.create(node(name, gpus=0, cpu="0", memory="0", taints=[taint]))
        await self._cluster.create(self._probe(name, tolerations=[taint]))
        await self.bound(name, 1)
        await self._cluster.force_delete("Pod", name)
        await self._cluster.force_delete("Node", name)

    async def caught_up(self):
        """Return once the scheduler has acted on every change to pods so far."""
        name = f"{_PROBE}-{secrets.token_hex(4)}"
        await self._cluster.create(self._probe(name))
        await self.waiting(name, "Unschedulable")
        await self._cluster.force_delete("Pod", name)

    async def pods(self, prefix, *, namespace=None):
        listed = await self._cluster.list("Pod", namespace=namespace)
        by_name = {each["metadata"]["name"]: each for each in listed}
        return {name: each for name, each in by_name.items() if f"{name}-".startswith(f"{prefix}-")}

    async def places(self, prefix, *, namespace=None):
        """The node of each pod that is bound and is not being deleted."""
        return {
            name: each["spec"]["nodeName"]
            for name, each in (await self.pods(prefix, namespace=namespace)).items()
            if "nodeName" in each["spec"] and "deletionTimestamp" not in each["metadata"]
        }

    async def bound(self, prefix, count, *, namespace=None):
        """Wait until exactly this many pods have a place, and return the places."""

        async def check():
            places = await self.places(prefix, namespace=namespace)
            assert len(places) == count, places
            return places

        return await eventually_passes(check)

    async def waiting(self, prefix, reason, words="", *, namespace=None):
        """Wait until every pod, and there is one at least, is unbound for this reason."""

        async def check():
            pods = await self.pods(prefix, namespace=namespace)
            assert pods, f"no pod is called {prefix}"
            for each in pods.values():
                condition = condition_of(each, "PodScheduled")
                shown = each["spec"].get("nodeName"), condition.get("reason")
                assert shown == (None, reason), shown
                assert words in condition["message"], condition

        await eventually_passes(check)

    async def record(self, name):
        """Wait until a pod is bound, and return its placement record."""
        await self.bound(name, 1)
        annotations = (await self._cluster.get("Pod", name))["metadata"]["annotations"]
        return json.loads(annotations["muster.dev/placement"])

    async def released(self, name):
        """Wait until a pod is being deleted by the scheduler, and return why."""

        async def deleted():
            manifest = await self._cluster.get("Pod", name)
            return "deletionTimestamp" in manifest["metadata"] and manifest

        condition = condition_of(await eventually(deleted), "DisruptionTarget")
        assert condition["reason"] == "GangReleased"
        return condition["message"]

    async def set_phases(self, prefix, phase):
        for name in await self.pods(prefix):
            await self._cluster.set_phase(name, phase)

    async def remove(self, prefix):
        for name in await self.pods(prefix):
            await self._cluster.force_delete("Pod", name)

    async def status(self, dialect, name, **fields):
        """Wait until a PodGroup's status has these fields, and return all of it."""

        async def check():
            status = (await self._cluster.get(kind_of(dialect), name)).get("status", {})
            assert {field: status.get(field) for field in fields} == fields, status
            return status

        return await eventually_passes(check)

    async def summary(self, service, name, **fields):
        """Wait until a gang's summary has these fields, and return all of it."""

        async def check():
            code, text = await service.get(f"{SUMMARIES}/gang/{self._cluster.namespace}/{name}")
            summary = json.loads(text)
            assert code == 200, summary
            assert {field: summary[field] for field in fields} == fields, summary
            return summary

        return await eventually_passes(check)

    def pod_set(self, *names):
        """Pods as a summary encodes them."""
        return {f"{self._cluster.namespace}/{name}": {} for name in names}

    def _probe(self, name, **spec):
        selector = {"kubernetes.io/hostname": name}
        return pod(name, scheduler=self._scheduler_name, nodeSelector=selector, **spec)
