"""A churning mix of gangs, slices, claims and plain pods, in queues that evict from each other.

It plays the jobs' controllers too: lost members are replaced, and so is any pod of a ReplicaSet.
Like the kubelet, it talks to an API server that no fault touches, so work goes on changing while
Muster is cut off.

No name is used twice. A few namespaces at a time take jobs of every queue, and each is deleted once
it has had its share of them and is empty.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import anyio

from muster.kube.client import ApiError
from muster.sandbox.definitions import queue_definition
from muster.sandbox.devices import API_VERSION, claiming, gpu_class, gpu_slice, gpu_template
from tests.chaos.checker import CARD_GB
from tests.support.api import ALL_NAMESPACES
from tests.support.manifests import gang, node, owned_by, pod, queue, slice_of, sliced_node

MAIN = {"pool": "main"}
NODES = [
    *(node(f"n{at}", gpus=4, cpu="12", labels=MAIN) for at in range(4)),
    *(sliced_node(f"s{at}", 2, gb=CARD_GB, cpu="16", labels=MAIN) for at in range(3)),
    *(node(f"d{at}", gpus=0, cpu="12", labels=MAIN) for at in range(2)),
]
DEVICES = [gpu_class(), *(gpu_slice(f"d{at}", 4) for at in range(2))]
TEMPLATES = [gpu_template(f"gpus-{count}", count) for count in (1, 2)]
QUEUES = [
    queue("science", limit=22),
    queue("vision", parent="science", guarantee=8, limit=14, movable=True),
    queue("speech", parent="science", guarantee=6),
    queue("serving", guarantee=6, limit=12),
    queue("batch", limit={"nvidia.com/gpu": 16, "cpu": 30}, reclaim="FairShare"),
]
PRIORITIES = {"low": 0, "middle": 10, "high": 20}
_MOST_JOBS = 24
_OPEN_NAMESPACES = 3
_JOBS_PER_NAMESPACE = 20


class _Job(NamedTuple):
    namespace: str
    size: int
    owned: bool
    make: Callable  # Its next pod.


class Workload:
    def __init__(self, api, checker, random):
        self._api = api
        self._checker = checker
        self._random = random
        self._serial = itertools.count()
        self._jobs = {}  # By label.
        self._namespaces = {}  # How many more jobs each takes.

    async def set_up(self):
        classes = (
            {
                "apiVersion": "scheduling.k8s.io/v1",
                "kind": "PriorityClass",
                "metadata": {"name": name},
                "value": value,
            }
            for name, value in PRIORITIES.items()
        )
        shared = queue_definition(), *classes, *NODES, *DEVICES, *TEMPLATES, *QUEUES
        await self._api.create_all(shared)

    async def step(self):
        """Replace what was lost, end some job and submit another."""
        # The real garbage collector would look for the ReplicaSets, which do not exist.
        for claim in self._checker.orphans():
            kind = f"{API_VERSION}/ResourceClaim"
            await self._api.force_delete(kind, claim.name, namespace=claim.namespace)
        await self._delete_spent_namespaces()
        for label, (_, size, owned, make) in list(self._jobs.items()):
            job = self._checker.jobs.get(label)
            live = [each for each in job.pods.values() if each.grace is None] if job else []
            if all(each.finished for each in live) and (live or not owned):
                await self._end(label)
            elif len(live) < size and (owned or self._random.random() < 0.3):
                await self._api.create_all([make() for _ in range(size - len(live))])
        # To end a gang that is partly bound would hide whether Muster ever does.
        jobs = {label: self._checker.jobs[label] for label in self._jobs}
        endable = [label for label, job in jobs.items() if job.started or not job.bound]
        if len(self._jobs) >= _MOST_JOBS and endable:
            await self._end(self._random.choice(endable))
        while len(self._jobs) < _MOST_JOBS / 2 or self._random.random() < 0.6:
            if len(self._jobs) < _MOST_JOBS + 2:
                await self._submit()

    async def delete(self, name, namespace=None, *, grace=1):
        path = await self._api.path("Pod", name, namespace)
        with suppress(ApiError):
            await self._api.call("DELETE", path, {"gracePeriodSeconds": grace})

    async def delete_all(self, **selectors):
        for each in await self._api.list("Pod", namespace=ALL_NAMESPACES, **selectors):
            await self.delete(each["metadata"]["name"], each["metadata"]["namespace"])

    async def replace_node(self, name):
        """Delete a node, collect its pods as the control plane would, and bring it back."""
        await self._api.delete("Node", name)
        await anyio.sleep(0.3)
        await self.delete_all(fieldSelector=f"spec.nodeName={name}")
        await self._api.create(next(each for each in NODES if each["metadata"]["name"] == name))

    async def _delete_spent_namespaces(self):
        """Only empty ones, or their controller would clear the claims that Muster had stranded."""
        used = self._checker.namespaces_in_use() | {job.namespace for job in self._jobs.values()}
        for name, left in list(self._namespaces.items()):
            if not left and name not in used:
                del self._namespaces[name]
                await self._api.delete("Namespace", name)

    async def _next_namespace(self):
        while sum(map(bool, self._namespaces.values())) < _OPEN_NAMESPACES:
            name = f"team{next(self._serial)}"
            await self._api.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
            await self._api.create_all(_within(name, each) for each in TEMPLATES)
            self._namespaces[name] = self._random.randint(1, _JOBS_PER_NAMESPACE)
        name = self._random.choice([name for name, left in self._namespaces.items() if left])
        self._namespaces[name] -= 1
        return name

    async def _end(self, label):
        del self._jobs[label]
        await self.delete_all(labelSelector=f"job={label}")

    async def _submit(self):
        choose, namespace = self._random.choice, await self._next_namespace()
        name, label = f"job{next(self._serial)}", f"run{next(self._serial)}"
        size = choose([1, 1, 2, 3, 4, 6])
        gpus, slices = choose([(1, {}), (1, {}), (2, {}), (0, slice_of(choose([10, 20, 40])))])
        claimed = choose([0, 0, gpus])
        gpus -= claimed
        options = {
            "requests": {"cpu": choose([1, 2, 3]), **slices},
            "labels": {"job": label, "muster.dev/queue": choose(QUEUES[1:])["metadata"]["name"]},
            "priorityClassName": choose(list(PRIORITIES)),
            "nodeSelector": MAIN,
        }
        if owned := choose([True, True, False]):
            options["metadata"] = owned_by("ReplicaSet", label)
        settings = {"wait-time": "3s", "mode": choose(["Strict", "Strict", "NonStrict"])}
        settings |= choose([{}, {}, {"repair-timeout": "2s"}])
        quorum = choose([size, size, max(size - 2, 2)])
        runtime = choose([{}, {"muster.dev/simulated-runtime": "2s"}])

        def make():
            made = _within(namespace, member())
            return claiming(made, f"gpus-{claimed}") if claimed else made

        def member():
            at = next(self._serial)
            if size == 1:
                return pod(f"{name}-{at}", gpus, annotations=runtime, **options)
            return gang(name, [gpus], quorum=quorum, first=at, settings=settings, **options)[0]

        self._jobs[label] = _Job(namespace, size, owned, make)
        await self._api.create_all([make() for _ in range(size)])


def _within(namespace, manifest):
    return manifest | {"metadata": manifest["metadata"] | {"namespace": namespace}}
