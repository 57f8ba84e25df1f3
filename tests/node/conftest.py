"""One control plane and node for all these tests. Each test finds the cards idle."""

import os
from unittest.mock import patch

import pytest

from muster.kube.client import Client
from muster.kube.credentials import load_credentials
from muster.sandbox import control_plane
from tests.node.isolate import ISOLATED
from tests.node.machine import LOG_TAIL, Machine
from tests.support.api import Api
from tests.support.service import Service
from tests.support.waiting import eventually

_SANDBOX_FLAGS = control_plane._apiserver_flags
_ACCOUNT = {
    "apiVersion": "v1",
    "kind": "ServiceAccount",
    "metadata": {"name": "default"},
    "automountServiceAccountToken": False,
}


def _flags_that_mount_tokens(*arguments):
    """The sandbox turns off the admission plugin that gives a pod its credentials."""
    return [flag.replace("=ServiceAccount,", "=") for flag in _SANDBOX_FLAGS(*arguments)]


@pytest.fixture(scope="session")
def plane():
    if ISOLATED not in os.environ:
        pytest.skip("a kubelet would change this machine: run `make test-node`")
    with (
        patch.object(control_plane, "_apiserver_flags", _flags_that_mount_tokens),
        control_plane.control_plane() as plane,
    ):
        yield plane


@pytest.fixture(scope="session")
def machine(plane):
    return Machine(plane)


@pytest.fixture(scope="module")
def _from_checkout(plane, machine):
    service = Service(plane.workspace, plane.kubeconfig, "--no-leader-elect")
    machine.start_agent()
    yield service
    service.kill()
    machine.stop_agent()


@pytest.fixture
def service(_from_checkout):
    """The scheduler and the agent, run from the checkout for all the tests of a file."""
    yield _from_checkout
    print(f"--- log of the scheduler ---\n{_from_checkout.log[-LOG_TAIL:]}")


@pytest.fixture
async def cluster(plane, machine):
    """Only its pods are deleted afterwards, and gracefully: the node has to stay."""
    async with Client(await load_credentials(plane.kubeconfig), connections=16) as client:
        cluster = Api(client, "default")
        if not await cluster.get("ServiceAccount", "default"):
            await cluster.create(_ACCOUNT)
        yield cluster
        for program in machine.programs:
            print(f"--- log of {program.name} ---\n{program.log[-LOG_TAIL:]}")
        await cluster.call("DELETE", await cluster.path("Pod"))

        async def none_is_left():
            return not await cluster.list("Pod")

        await eventually(none_is_left)
