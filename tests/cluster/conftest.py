"""Fixtures for tests against a real API server."""

import os
import platform

import anyio
import pytest

from muster.kube.client import Client
from muster.kube.credentials import load_credentials
from muster.kube.wire.publication import CONFIG_MAP
from muster.sandbox.binaries import BinariesUnavailableError, find_binary
from muster.sandbox.control_plane import control_plane
from muster.sandbox.definitions import queue_definition
from tests.support.cluster import open_cluster
from tests.support.command import in_this_process
from tests.support.gangs import Gangs, Scheduler, definition
from tests.support.proxy import open_proxy

_MUST_RUN = os.environ.get("CI") and (platform.system(), platform.machine()) == ("Linux", "x86_64")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if _MUST_RUN and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"cluster tests may not be skipped in CI. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def binaries():
    try:
        for name in ("kube-apiserver", "kube-controller-manager", "etcd", "kubectl", "helm"):
            find_binary(name)
    except BinariesUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def plane():
    with control_plane() as plane:
        yield plane


@pytest.fixture
async def cluster(plane):
    """The shared control plane, emptied after each test, with a namespace of the test's own."""
    async with open_cluster(plane) as cluster:
        yield cluster


@pytest.fixture
def pristine_plane():
    with control_plane() as plane:
        yield plane


@pytest.fixture
async def pristine_cluster(pristine_plane):
    """A control plane of the test's own, for when no definition or release may be there yet."""
    async with open_cluster(pristine_plane) as cluster:
        yield cluster


@pytest.fixture
async def proxy(cluster):
    async with open_proxy(cluster.plane, cluster.kubeconfig) as proxy:
        yield proxy


@pytest.fixture
async def proxied_client(cluster, proxy):
    async with Client(await load_credentials(proxy.kubeconfig), connections=4) as client:
        yield client
        await cluster.stop_background()  # A task may still be using the client.


@pytest.fixture(scope="module")
def scheduler(plane):
    """It answers to Volcano's name too, so Volcano PodGroups with no pods are its own."""
    scheduler = Scheduler(plane, ["muster", "volcano"])
    yield scheduler
    scheduler.kill()


@pytest.fixture
async def gangs(cluster, scheduler):
    """The gangs in `cluster`, with the module's scheduler running and every dialect served."""
    await scheduler.start(cluster)
    earlier = scheduler.service.log
    yield Gangs(cluster)
    if service := scheduler.service:
        print(f"--- log of the shared muster ---\n{service.log.removeprefix(earlier)}")
        if service.exit_code is not None:
            scheduler.kill()
            pytest.fail("the shared muster crashed")


@pytest.fixture
async def cli(cluster, monkeypatch, capsys):
    """Runs a command, in a cluster where no earlier test's Muster has left its record."""
    await cluster.force_delete_all("ConfigMap", fieldSelector=f"metadata.name={CONFIG_MAP}")
    for manifest in (queue_definition(), definition("volcano")):
        if not await cluster.get(manifest["kind"], manifest["metadata"]["name"]):
            await cluster.create(manifest)

    async def run(*args, kubeconfig=cluster.kubeconfig, stdin=""):
        command = (*args, "--kubeconfig", kubeconfig)
        return await anyio.to_thread.run_sync(in_this_process, monkeypatch, capsys, command, stdin)

    return run
