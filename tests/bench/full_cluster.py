"""A full cluster that 30 queues share, with a backlog of mixed gangs."""

import random
from itertools import count

from muster.sandbox.definitions import queue_definition
from tests.bench.backlog import GPUS_PER_NODE, create_all, define, for_all, post
from tests.bench.week import MIX
from tests.support.manifests import gang, nodes, pod, queue

TEAMS = [f"team-{number}" for number in range(30)]

_QUEUES_PATH = "/apis/muster.dev/v1/queues"
_GUARANTEED_SHARE = 0.9
_ONE_GPU_NODES = 0.2  # These run eight pods each, and the others one.
_DECLARED_SHARE = 0.7


class FullCluster:
    def __init__(self, client, node_count):
        self._client = client
        self._nodes = nodes(node_count, GPUS_PER_NODE)
        self._chance = random.Random(1)
        self._numbers = count()
        self.running = list(self._running_pods())
        self._chance.shuffle(self.running)

    async def create(self):
        client = self._client
        await define(client, queue_definition(), _QUEUES_PATH)
        guarantee = int(_GUARANTEED_SHARE * len(self._nodes) * GPUS_PER_NODE / len(TEAMS))
        for team in TEAMS:
            await post(client, "/api/v1/namespaces", {"metadata": {"name": team}})
            await post(client, _QUEUES_PATH, queue(team, guarantee=guarantee, namespaces=[team]))
        await create_all(client, "/api/v1/nodes", iter(self._nodes))
        await self.submit(self.running)

    def draw_gangs(self, how_many):
        """The team, members and GPUs for each member of so many gangs."""
        shapes = self._chance.choices(MIX, [each[2] for each in MIX], k=how_many)
        return [(self._chance.choice(TEAMS), members, gpus) for members, gpus, _ in shapes]

    def pods_of(self, team, members, gpus):
        """A new gang. Gangs of one size still differ in their CPUs and their declared run time."""
        options = self._options(team, gpus)
        return gang(f"job{next(self._numbers)}", [gpus] * members, **options)

    async def submit(self, pods):
        await for_all(lambda each: post(self._client, pods_path(each), each), iter(pods))

    def _running_pods(self):
        for number, node in enumerate(self._nodes):
            name, team = node["metadata"]["name"], TEAMS[number % len(TEAMS)]
            gpus = 1 if number < _ONE_GPU_NODES * len(self._nodes) else GPUS_PER_NODE
            for card in range(GPUS_PER_NODE // gpus):
                yield pod(f"run-{name}-{card}", gpus, nodeName=name, **self._options(team, gpus))

    def _options(self, team, gpus):
        declared = self._chance.random() < _DECLARED_SHARE
        runtime = {"muster.dev/max-runtime": f"{self._chance.randint(1, 24)}h"}
        return {
            "requests": {"cpu": gpus * self._chance.randint(1, 8), "memory": f"{16 * gpus}Gi"},
            "annotations": runtime if declared else {},
            "metadata": {"namespace": team},
            "terminationGracePeriodSeconds": 0,  # No kubelet runs.
        }


def pods_path(manifest):
    return f"/api/v1/namespaces/{manifest['metadata']['namespace']}/pods"
