"""One case of many on a shared scheduler, with a namespace and nodes of its own."""

from collections import Counter

from tests.support.api import Api
from tests.support.gangs import Gangs, condition_of
from tests.support.manifests import node, pod
from tests.support.waiting import eventually, eventually_passes

TAINT = {"key": "case", "effect": "NoSchedule"}  # It keeps out the examples, which select no node.
NO_ROOM = "Unschedulable"


class Case(Gangs):
    def __init__(self, cluster, name):
        self.api = Api(cluster.client, name)
        super().__init__(self.api)
        self.cluster, self.name = cluster, name
        self.pool = {"nodeSelector": {"case": name}, "tolerations": [TAINT]}
        self.gpu, self.no_gpu = self.pod("", 1), self.pod("", 0)
        self._nodes = 0

    def pod(self, name, gpus, **options):
        return pod(name, gpus, **self.pool, **options)

    async def room(self, gpus, **labels):
        """Adds a node, and returns its name."""
        self._nodes += 1
        name, labels = f"{self.name}-{self._nodes}", labels | {"case": self.name}
        await self.add_nodes([node(name, gpus=gpus, labels=labels, taints=[TAINT])])
        return name

    async def create(self, *manifests):
        await self.api.create_all(manifests)

    async def unbound(self, prefix, count, reason=NO_ROOM, words=""):
        """Waits until exactly so many pods wait for this reason. Returns the bound ones."""

        async def check():
            pods = await self.pods(prefix)
            places = {name: each["spec"].get("nodeName") for name, each in pods.items()}
            shown = [condition_of(pods[name], "PodScheduled") for name in pods if not places[name]]
            assert [each.get("reason") for each in shown] == [reason] * count, (places, shown)
            assert all(words in each["message"] for each in shown), shown
            return {name: place for name, place in places.items() if place}

        return await eventually_passes(check)

    async def starts_whole(self, prefix, count):
        """With room for one pod fewer none binds, and with one more GPU all do."""
        assert await self.unbound(prefix, count) == {}
        await self.room(1)
        await self.bound(prefix, count)

    async def holds_the_rest(self, prefix, first, total):
        """The nodes have room for `total` pods, of which `first` are bound but not ready."""
        names = await self.bound(prefix, first)
        await self.create(self.pod("other", 1))
        await self.unbound("other", 1)
        assert (await self.pods(prefix)).keys() == names.keys()
        for name in names:
            await self.set_ready(name)
        return await self.bound(prefix, total)

    async def set_ready(self, name):
        async def runs():
            return (await self.api.get("Pod", name))["status"]["phase"] == "Running"

        await eventually(runs)
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        strategic = "application/strategic-merge-patch+json"
        await self.api.patch("Pod", name, ready, subresource="status", content_type=strategic)

    async def labels(self, names, key):
        """How many of these pods have each value of a label."""
        pods = [await self.api.get("Pod", name) for name in names]
        return Counter(each["metadata"]["labels"][key] for each in pods)
