"""One control plane, node and scheduler for all these tests. Each test finds the cards idle."""

import os

import pytest

from muster.kube.client import Client
from muster.kube.credentials import load_credentials
from muster.sandbox.control_plane import control_plane
from tests.node.isolate import ISOLATED
from tests.node.machine import Machine
from tests.support.api import Api
from tests.support.service import Service
from tests.support.waiting import eventually

_LOG_TAIL = 10_000


@pytest.fixture(scope="session")
def plane():
    if ISOLATED not in os.environ:
        pytest.skip("a kubelet would change this machine: run `make test-node`")
    with control_plane() as plane:
        yield plane


@pytest.fixture(scope="session")
def machine(plane):
    return Machine(plane)


@pytest.fixture(scope="session")
def service(plane):
    return Service(plane.workspace, plane.kubeconfig, "--no-leader-elect")


@pytest.fixture
async def cluster(plane, machine, service):
    """Only its pods are deleted afterwards, and gracefully: the node has to stay."""
    async with Client(await load_credentials(plane.kubeconfig), connections=16) as client:
        cluster = Api(client, "default")
        yield cluster
        for program in (machine.kubelet, machine.agent, service.program):
            print(f"--- log of {program.name} ---\n{program.log[-_LOG_TAIL:]}")
        await cluster.call("DELETE", await cluster.path("Pod"))

        async def none_is_left():
            return not await cluster.list("Pod")

        await eventually(none_is_left)
