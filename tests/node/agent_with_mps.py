"""The agent with pretend cards but its real MPS handling, which no flag combines."""

import sys
from pathlib import Path

import anyio

from muster.agent.daemon import run_until_signalled, serve
from muster.agent.hardware import PretendHardware
from muster.agent.kubelet import Kubelet
from muster.agent.mps import HOST_FOLDER, Daemons
from muster.agent.strategy import DeviceListStrategy
from tests.node.machine import CARDS_GB, NODE


async def main():
    kubeconfig, strategy = Path(sys.argv[1]), DeviceListStrategy(sys.argv[2])
    hardware, daemons = PretendHardware(NODE, CARDS_GB), Daemons(HOST_FOLDER)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(daemons.run, hardware)
        await serve(
            NODE, kubeconfig, Kubelet(Path("/var/lib/kubelet")), hardware, daemons, strategy
        )


if __name__ == "__main__":
    run_until_signalled(main)
