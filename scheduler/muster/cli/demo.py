"""`muster demo`."""

from typing import Annotated

import typer


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the cluster up for kubectl, until Ctrl-C.")
    ] = False,
) -> None:
    """Watch gangs compete and share GPUs, on a real local control plane with pretend nodes."""
    from muster.cli.story.telling import tell

    tell(keep=keep)
