"""A real card, with 6 gb free. The MPS daemons are the test's own, and no setting is changed."""

import os
import sys
import tempfile
from pathlib import Path

import anyio
import pytest

from muster.agent.devices import devices_of, grant
from muster.agent.hardware import HardwareError, Nvml
from muster.agent.mps import Daemons
from tests.support.waiting import eventually

ENOUGH_MIB = 5000


@pytest.fixture
async def cards():
    try:
        return await Nvml().cards()
    except HardwareError as error:
        pytest.fail(f"these tests need an NVIDIA card: {error}", pytrace=False)


async def allocatable_mib(resource, count, card, daemons):
    """What a process can take with a container's variables, its mounts undone."""
    ids = [device.id for device in devices_of(resource, [card])][:count]
    granted = grant(resource, ids, daemons)
    on_host = {mount.container_path: mount.host_path for mount in granted.mounts}
    variables = {each.name: on_host.get(each.value, each.value) for each in granted.variables}
    # In a container, NVIDIA's runtime would hide the other cards.
    variables["CUDA_VISIBLE_DEVICES"] = variables["NVIDIA_VISIBLE_DEVICES"]
    command = [sys.executable, Path(__file__).with_name("allocate.py"), str(ENOUGH_MIB)]
    with anyio.fail_after(120):
        done = await anyio.run_process(command, env=os.environ | variables, stderr=None)
    return int(done.stdout)


async def test_discovery_agrees_with_nvidia_smi(cards):
    query = ["--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"]
    listed = (await anyio.run_process(["nvidia-smi", *query])).stdout.decode().splitlines()
    for card in cards:
        assert f"{card.index}, {card.uuid}, {card.model}, {card.memory_mib}" in listed
        assert card.healthy


async def test_a_process_cannot_allocate_past_its_slice(cards):
    assert os.geteuid() == 0, "only root may run MPS for several users"
    card = cards[0]
    with tempfile.TemporaryDirectory() as folder:
        daemons = Daemons(Path(folder))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(daemons.run, Nvml())
            await eventually(lambda: daemons.answers(card.uuid))
            # The context itself counts against the cap, hence the room below it.
            assert 1000 <= await allocatable_mib("nvidia.com/gpu-2gb", 1, card, daemons) <= 2000
            assert 3000 <= await allocatable_mib("nvidia.com/gpu-2gb", 2, card, daemons) <= 4000
            await daemons.stop_idle_server(card.uuid)
            assert await allocatable_mib("nvidia.com/gpu", 1, card, daemons) == ENOUGH_MIB
            tasks.cancel_scope.cancel()
