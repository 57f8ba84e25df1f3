"""`muster demo`."""

from typing import Annotated

import typer


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the cluster up for kubectl, until Ctrl-C.")
    ] = False,
) -> None:
    """Watch two gangs compete on a real local control plane with pretend GPU nodes."""
    from muster.cli.story import tell

    tell(keep=keep)
