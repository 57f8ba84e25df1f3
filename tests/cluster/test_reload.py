"""A changed config file takes effect in the running replicas, and a bad one does not."""

import itertools
import json
import sys

import anyio
import pytest
import yaml

from muster.kube.wire.publication import CONFIG_MAP
from muster.sandbox.definitions import queue_definition
from tests.support.command import complaint, muster
from tests.support.manifests import gang, node, nodes, pod, queue
from tests.support.outcomes import bound, placements, waiting
from tests.support.proxy import relay
from tests.support.service import Service
from tests.support.waiting import eventually, eventually_passes

WITH_PLUGINS = (sys.executable, "-m", "tests.support.reloading")
NO_EVICTIONS = {"actions": "allocate"}
SPREAD = {"plugins": {"packing": {"arguments": {"strategy": "spread"}}}}
WIDGETS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "widgets.example.com"},
    "spec": {
        "group": "example.com",
        "scope": "Cluster",
        "names": {"kind": "Widget", "plural": "widgets"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object"}},
            }
        ],
    },
}


class Mounted:
    """A config file as the kubelet mounts it: a link into a folder that is swapped whole."""

    def __init__(self, folder):
        self.path = folder / "config.yaml"
        self.path.symlink_to("..data/config.yaml")
        self._versions = itertools.count()

    def swap(self, config):
        folder = self.path.with_name(f"..{next(self._versions)}")
        folder.mkdir()
        (folder / self.path.name).write_text(yaml.safe_dump(config))
        self.path.with_name("..data_tmp").symlink_to(folder.name)
        self.path.with_name("..data_tmp").replace(self.path.with_name("..data"))

    def write(self, text):
        self.path.write_text(text)

    def rename(self, config):
        self.path.with_name("new").write_text(yaml.safe_dump(config))
        self.path.with_name("new").replace(self.path.resolve())

    def remove(self):
        self.path.resolve().unlink()


@pytest.fixture
def file(tmp_path):
    return Mounted(tmp_path)


async def start(cluster, file, *args, kubeconfig=None):
    arguments = kubeconfig or cluster.kubeconfig, "--config", file.path, *args
    service = Service(cluster.plane.workspace, *arguments, muster=WITH_PLUGINS)
    cluster.programs.append(service.program)
    await service.ready()
    return service


async def shows(service, **expected):
    async def check():
        assert (await service.get("/readyz"))[0] == 200 or pytest.fail("a replica became unready")
        found = await service.metrics()
        assert {name: found[f"muster_{name}"] for name in expected} == expected

    await eventually_passes(check)


def logged(service, event):
    return [each for each in map(json.loads, service.log.splitlines()) if event in each["event"]]


async def gpu_seconds(service):
    return (await service.metrics()).get("muster_gpu_used_seconds_total (unknown) blue")


async def published(cluster):
    return json.loads((await cluster.get("ConfigMap", CONFIG_MAP))["data"]["muster"])


async def term(cluster):
    spec = (await cluster.get("Lease", "muster"))["spec"]
    return spec["holderIdentity"], spec["leaseTransitions"]


async def test_leader_and_standby_take_each_good_config_and_refuse_each_bad_one(cluster, file):
    if not await cluster.get("CustomResourceDefinition", "queues.muster.dev"):
        await cluster.create(queue_definition())
    red, blue = ({"muster.dev/queue": name} for name in ("red", "blue"))
    await cluster.create_all([queue("red", guarantee=4), queue("blue"), *nodes(2, 4)])
    await cluster.create_all(
        gang("guest", [2, 2], annotations=blue) + gang("kept", [4], annotations=blue)
    )
    file.swap(NO_EVICTIONS)
    leader = await start(cluster, file)
    standby = await start(cluster, file)
    await bound(cluster, "guest-0", "guest-1", "kept-0")
    await cluster.create_all(gang("owner", [2, 2], annotations=red))
    await waiting(cluster, "owner-0", "Unschedulable")
    first_term = await term(cluster)

    async def leaving():
        pods = [each["metadata"] for each in await cluster.list("Pod")]
        return sorted(each["name"] for each in pods if "deletionTimestamp" in each)

    # The parked gang is tried with the new actions. Its victims outlast one more reload.
    file.swap({})
    await waiting(cluster, "owner-0", "WaitingForVictims")
    await eventually(lambda: len(logged(leader, "evicted")) in (1, 2))
    await eventually(lambda: gpu_seconds(leader))
    used = await gpu_seconds(leader)
    file.rename(SPREAD)
    await shows(leader, config_reloads_total=2, leader=1)
    victims = await leaving()
    assert victims in (["guest-0", "guest-1"], ["kept-0"])
    for name in victims:
        await cluster.force_delete("Pod", name)
    await bound(cluster, "owner-0", "owner-1")
    assert (await leaving(), len(logged(leader, "evicted"))) == ([], len(victims))
    await shows(leader, **{"binds_total bound": 5})
    assert await eventually(lambda: gpu_seconds(leader)) > used
    assert json.loads((await leader.get(f"/traces/{cluster.namespace}/kept"))[1])
    good = await published(cluster)
    assert "spread" in json.dumps(good["config"])

    faults = {
        "plugins: {packing: {argu": "line 2",
        "# Nothing\n": "the file is empty",
        "plugins: {packing: {arguments: {strategy: best}}}": "cannot start plugin packing",
    }
    for text, cause in faults.items():
        file.write(text)

        async def is_published(cause=cause):
            return cause in (await published(cluster))["configRefusal"]

        await eventually(is_published)
    assert (await published(cluster))["config"] == good["config"]
    assert len(logged(leader, "refused the config")) == len(faults)
    await shows(standby, config_refused=1)
    assert cause in json.loads((await leader.get("/status/overview"))[1])["configRefusal"]
    result = await anyio.to_thread.run_sync(
        muster, "doctor", "--kubeconfig", cluster.kubeconfig, "-ojson"
    )
    checks = json.loads(result.stdout)["checks"]
    assert [k["status"] for k in checks if cause in k["message"]] == ["failed"]

    file.write(f"# Only a comment is new.\n{yaml.safe_dump(SPREAD)}")
    await shows(leader, config_refused=0, config_reloads_total=2)
    await shows(standby, config_refused=0, leader=0)
    assert await term(cluster) == first_term

    # The standby spreads too. A replica that starts with no file takes the published config.
    file.remove()
    await cluster.create_all([node("m1"), node("m2")])
    for number in range(2):
        assert await leader.terminate() == 0
        leader = await start(cluster, file) if number else standby
        await shows(leader, config_refused=1, leader=1)
        names = f"a{number}", f"b{number}"
        await cluster.create_all([pod(name, 1) for name in names])
        assert sorted(await bound(cluster, *names)) == ["m1", "m2"]
    [line] = logged(leader, "starting on the last published")
    assert "No such file" in line["cause"] == (await published(cluster))["configRefusal"]
    file.swap(NO_EVICTIONS)
    await shows(leader, config_refused=0, config_reloads_total=1, leader=1)
    assert (await published(cluster))["config"]["actions"] == "allocate"


async def test_with_nothing_published_a_bad_config_ends_the_replica(cluster, file):
    file.swap({"plugins": {"typo": {}}})
    arguments = "run", "--kubeconfig", cluster.kubeconfig, "--config", file.path
    assert "unknown plugin 'typo'" in complaint(await anyio.to_thread.run_sync(muster, *arguments))


async def test_a_reload_finishes_binds_follows_new_kinds_and_leaks_nothing(cluster, file, proxy):
    def counting(number, **more):
        return {"plugins": {"census": {"arguments": {"number": number}}, **more}}

    async def census(number):
        await cluster.force_delete("Pod", "census")
        await cluster.create(pod("census"))
        message = await waiting(cluster, "census", "Refused", f"census {number}")
        return json.loads(message[message.index("{") :])

    may_bind = anyio.Event()

    async def delay(call):
        await may_bind.wait()
        return await relay(call)

    slow = proxy.inject(delay, when=lambda call: call.path.endswith("g-1/binding"))
    file.swap(counting(0))
    service = await start(cluster, file, "--no-leader-elect", kubeconfig=proxy.kubeconfig)
    await cluster.create_all([*nodes(2, 1), *gang("g", [1, 1])])
    await eventually(lambda: slow.hits)
    file.swap(counting(1))
    await eventually(lambda: logged(service, "the config has changed"))
    await shows(service, config_reloads_total=0, leader=1)
    may_bind.set()
    await shows(service, config_reloads_total=1, leader=1)
    assert ((await placements(cluster)).keys(), slow.hits) == ({"g-0", "g-1"}, 1)
    before = await census(1)

    # A plugin that could never list its kind would stop all scheduling.
    file.swap(counting(2, widgets={}))
    await shows(service, config_refused=1)
    await cluster.create(WIDGETS)
    await shows(service, config_refused=0, config_reloads_total=2)
    [line] = logged(service, "refused the config")
    assert "plugin widgets cannot list widgets: 404" in line["cause"]
    await cluster.create(pod("p"))
    await waiting(cluster, "p", "Refused", "no Widget")
    widget = {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "p"}}
    await cluster.create(widget)
    await bound(cluster, "p")

    file.swap(counting(3))
    await shows(service, config_reloads_total=3, leader=1)
    after = await census(3)
    assert after.pop("Task") < before.pop("Task") + before["Watch"]  # Requests come and go.
    assert after == before
    assert after["Framework"] == after["Caches"] == 1
    await cluster.delete("CustomResourceDefinition", "widgets.example.com")
    assert await service.terminate() == 0
