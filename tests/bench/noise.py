"""One tenant submits what is costly to plan, while another's small pods arrive steadily."""

from itertools import count, takewhile

import anyio
import msgspec

from muster.kube.client import MERGE_PATCH
from tests.bench.backlog import GPUS_PER_NODE, PODS_PATH, create_all, post
from tests.bench.bindings import RaceError, administrator, watch_bindings
from tests.bench.contenders import run_muster
from tests.bench.processes import until_idle
from tests.bench.steady import Latency, create_steadily
from tests.support.manifests import gang, node, pod

_NOISY_PATH = "/api/v1/namespaces/noisy/pods"
_LEASE_PATH = "/apis/coordination.k8s.io/v1/namespaces/default/leases/muster"
_HOST, _RACK = "kubernetes.io/hostname", "example.com/rack"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_RACKS = 50
# The API server takes only one spread constraint for each key.
_SPREAD_KEYS = [f"example.com/domain-{number}" for number in range(100)]
_PROBES_PER_SECOND = 10
_CHANGES, _CHANGES_PER_SECOND = 100, 20


def _nowhere(number, expressions):
    """Node affinity with one term for each expression, none of which a node satisfies."""
    terms = [
        {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}
        for key, values in expressions
    ]
    return pod(
        f"noise-{number}", 1, affinity={"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms}}}
    )


def _apart(*terms):
    return {"podAntiAffinity": {_REQUIRED: list(terms)}}


def _term(key, **labels):
    return {"topologyKey": key, "labelSelector": {"matchLabels": labels}}


def _distinct():
    for number in range(500):
        yield pod(
            f"noise-{number}",
            GPUS_PER_NODE,
            requests={"cpu": f"{1000 + number}m"},
            labels={"app": f"a{number}"},
            tolerations=[{"key": f"t{number}", "operator": "Exists"}],
            affinity=_apart(_term(_HOST, app=f"a{number}")),
        )


def _mixed_gangs():
    sizes = [1 + number % 4 for number in range(_RACKS + 1)]
    for name in ("a", "b", "c"):
        yield from gang(name, sizes, labels={"app": name}, affinity=_apart(_term(_RACK, app=name)))


def _node_terms():
    for number in range(20):
        yield _nowhere(number, ((f"key-{number}-{each}", ["x"]) for each in range(2_400)))


def _selector_values():
    for number in range(20):
        yield _nowhere(number, [(_HOST, [f"v{number}-{each}" for each in range(19_000)])])


def _affinity_terms():
    for number in range(50):
        terms = (_term(_HOST, app=f"a{number}-{each}") for each in range(100))
        yield pod(f"noise-{number}", 1, labels={"app": f"a{number}-0"}, affinity=_apart(*terms))


def _spread_terms():
    for number in range(20):
        terms = (_term(key, app=f"a{number}-{at}") for at, key in enumerate(_SPREAD_KEYS))
        spread = [each | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"} for each in terms]
        yield pod(f"noise-{number}", 1, topologySpreadConstraints=spread)


def _endless_search():
    """No rack takes two of these gangs, and there is one gang too many."""
    names = [f"g{number}" for number in range(_RACKS + 1)]
    settings = {"gang-group": ",".join(names), "required-topology": _RACK}
    for name in names:
        yield from gang(name, [4] * 11, settings=settings)


def _host_ports():
    for number in range(50):
        manifest = pod(f"noise-{number}", 1)
        ports = range(1_000 + 100 * number, 3_000 + 100 * number)
        container = manifest["spec"]["containers"][0]
        container["ports"] = [{"containerPort": each, "hostPort": each} for each in ports]
        yield manifest


def _other_limits():
    for number in range(50):
        claims = [f"claim-{number}-{each}" for each in range(256 * (number % 2))]
        yield pod(
            f"noise-{number}",
            requests={f"example.com/r{number}-{each}": 1 for each in range(60)},
            tolerations=[{"key": f"t{number}-{each}", "operator": "Exists"} for each in range(990)],
            volumes=[
                {"name": each, "persistentVolumeClaim": {"claimName": each}} for each in claims
            ],
        )


def _submitting(manifests):
    async def submit(client):
        for manifest in manifests():
            await client.request("POST", _NOISY_PATH, manifest)

    return submit


async def _changing_gang(client):
    """No node is empty, so the gang reserves most of them. The rest are left for the small pods."""
    await _submitting(lambda: gang("large", [GPUS_PER_NODE] * 800))(client)
    for number in range(_CHANGES):
        keys = {"muster.dev/wait-time": f"{60 + number}s", "example.com/count": str(number)}
        path, patch = f"{_NOISY_PATH}/large-0", {"metadata": {"annotations": keys}}
        await client.request("PATCH", path, patch, content_type=MERGE_PATCH)
        await anyio.sleep(1 / _CHANGES_PER_SECOND)


QUIET = "no noise"
NOISES = {
    QUIET: _submitting(tuple),
    "500 pods that all differ": _submitting(_distinct),
    "a changing gang of 800": _changing_gang,
    "mixed gangs with anti-affinity": _submitting(_mixed_gangs),
    "node terms": _submitting(_node_terms),
    "selector values": _submitting(_selector_values),
    "pod affinity terms": _submitting(_affinity_terms),
    "spread terms": _submitting(_spread_terms),
    "a gang group with an endless search": _submitting(_endless_search),
    "host ports": _submitting(_host_ports),
    "tolerations, resources, claims": _submitting(_other_limits),
}


async def beside_noise(plane, nodes, noise):
    async with administrator(plane) as client, watch_bindings(client) as bindings:
        await _create_cluster(client, nodes)
        with run_muster(plane) as program:
            await client.request("POST", PODS_PATH, pod("first", 1))
            await bindings.until(1, program)
            await until_idle(program)
            ended = anyio.Event()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_disturb, client, noise, ended)
                numbers = takewhile(lambda _: not ended.is_set(), count())
                probes = (pod(f"probe-{number}", 1) for number in numbers)
                sent_at = await create_steadily(client, probes, _PROBES_PER_SECOND)
            await bindings.until(1 + len(sent_at), program)
            lease = msgspec.json.decode(await client.request("GET", _LEASE_PATH))
    if lease["spec"].get("leaseTransitions"):
        raise RaceError("muster lost its Lease")
    return Latency.of(sent_at, bindings)


def _node(number):
    name = f"n{number}"
    return node(name, labels={_RACK: f"r{number % _RACKS}"} | dict.fromkeys(_SPREAD_KEYS, name))


async def _create_cluster(client, nodes):
    for name in ("noisy", "running"):
        await post(client, "/api/v1/namespaces", {"metadata": {"name": name}})
    await create_all(client, "/api/v1/nodes", map(_node, range(nodes)))
    running = (
        pod(f"run-{each}", 2, labels={"app": f"run-{each}"}, nodeName=f"n{each % nodes}")
        for each in range(2 * nodes)
    )
    await create_all(client, "/api/v1/namespaces/running/pods", running)


async def _disturb(client, noise, ended):
    """After the noise, pods end and a node changes, either of which may have it tried again."""
    await noise(client)
    for number in range(8):
        path = f"/api/v1/namespaces/running/pods/run-{number}"
        await client.request("DELETE", path, {"gracePeriodSeconds": 0})
        patch = {"metadata": {"labels": {"example.com/count": str(number)}}}
        await client.request("PATCH", "/api/v1/nodes/n0", patch, content_type=MERGE_PATCH)
        await anyio.sleep(1)
    ended.set()
