"""`muster demo`. Each scenario is a module with a `SCENARIO`, which `runner` lists."""

from typing import Annotated

import typer


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the cluster up for kubectl, until Ctrl-C.")
    ] = False,
) -> None:
    """Watch gangs compete and share GPUs, on a real local control plane with pretend nodes."""
    from muster.cli.demo.runner import run_demo

    run_demo(keep=keep)
