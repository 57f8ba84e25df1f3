"""`muster agent`."""

import importlib.util
import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from muster.agent.strategy import DeviceListStrategy
from muster.cli.options import KubeconfigOption
from muster.model.errors import InputError, quoted


def agent(
    node_name: Annotated[
        str | None, typer.Option(metavar="NAME", envvar="NODE_NAME", help="This node's name.")
    ] = None,
    kubeconfig: KubeconfigOption = None,
    kubelet_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds device-plugins/ and pod-resources/.")
    ] = Path("/var/lib/kubelet"),
    pretend_gpus: Annotated[
        str | None,
        typer.Option(metavar="GB,GB,...", help="Make up cards of these sizes; nothing is capped."),
    ] = None,
    mps_daemons: Annotated[
        bool, typer.Option("--mps-daemons", help="Run the cards' MPS daemons, and nothing else.")
    ] = False,
    device_list_strategy: Annotated[
        DeviceListStrategy, typer.Option(help="How the runtime is told a container's cards.")
    ] = DeviceListStrategy.ENVVAR,
    mount_shm: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Mount the slices' /dev/shm on the host, and exit."),
    ] = None,
) -> None:
    """Deliver GPU slices to the containers of this node."""
    if importlib.util.find_spec("pynvml") is None:
        raise InputError("the agent needs its extra: pip install 'muster-scheduler[agent]'")
    from muster.agent import shared_folders
    from muster.agent.daemon import run_until_signalled, serve
    from muster.agent.hardware import Nvml, PretendHardware
    from muster.agent.kubelet import Kubelet
    from muster.agent.mps import HOST_FOLDER, SHM, Daemons, PretendMps
    from muster.logs import configure_logging

    if mount_shm is not None:
        if mps_daemons or pretend_gpus is not None:
            raise InputError("--mount-shm mounts and exits, so it takes no cards and no daemons")
        configure_logging()
        shared_folders.mount_shm(HOST_FOLDER / SHM, mount_shm)
        return
    if mps_daemons:
        if pretend_gpus is not None:
            raise InputError("pretend GPUs have no MPS daemons: pass only one of the two options")
        run_until_signalled(partial(Daemons(HOST_FOLDER).run, Nvml()))
        return
    node = _checked_name(node_name)
    serve_node = partial(
        serve, node, kubeconfig, Kubelet(kubelet_dir), strategy=device_list_strategy
    )
    if pretend_gpus is None:
        run_until_signalled(partial(serve_node, Nvml(), Daemons(HOST_FOLDER)))
    else:
        hardware = PretendHardware(node, _sizes_gb(pretend_gpus))
        run_until_signalled(partial(serve_node, hardware, PretendMps()))


def _checked_name(name: str | None) -> str:
    if not name:
        raise InputError("name this node with --node-name or NODE_NAME")
    if not re.fullmatch(r"[a-z0-9][-.a-z0-9]{0,252}", name):
        raise InputError(f"{quoted(name)} is not a node's name")
    return name


def _sizes_gb(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]{0,3}(,[1-9][0-9]{0,3}){0,63}", text):
        raise InputError(
            f"--pretend-gpus is {quoted(text)}, but must list up to 64 sizes in gb, as in 80,80,16"
        )
    return [int(size) for size in text.split(",")]
