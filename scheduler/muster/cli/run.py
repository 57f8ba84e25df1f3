"""`muster run`."""

import gc
import re
from typing import Annotated

import typer

from muster.cli.options import (
    ConfigOption,
    GangsFromOwnersOption,
    KubeconfigOption,
    checked_scheduler_names,
)
from muster.model.errors import InputError, quoted


def run(
    kubeconfig: KubeconfigOption = None,
    config: ConfigOption = None,
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A schedulerName to answer to. [default: muster]"),
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Serves every route; these name users' pods.")
    ] = "127.0.0.1:10251",
    probe_listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serves only /healthz, /readyz and /metrics."),
    ] = None,
    no_leader_elect: Annotated[
        bool, typer.Option("--no-leader-elect", help="Schedule at once, without a Lease.")
    ] = False,
    gangs_from_owners: GangsFromOwnersOption = False,
) -> None:
    """Run the scheduler."""
    gc.disable()  # Imports make many objects and no garbage. The service enables gc again.
    from muster.runtime import service
    from muster.runtime.routes import Address

    settings = service.Settings(
        kubeconfig,
        checked_scheduler_names(scheduler_name or ["muster"]),
        Address(*_address("--listen", listen)),
        Address(*_address("--probe-listen", probe_listen)) if probe_listen else None,
        leader_elect=not no_leader_elect,
        config=config,
        gangs_from_owners=gangs_from_owners,
    )
    service.run(settings)


def _address(flag: str, text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([-\w.]*)):([0-9]{1,5})", text, re.ASCII)
    if match is None or int(match[3]) > 65535:
        raise InputError(f"{flag} is {quoted(text)}, but must be HOST:PORT")
    return match[1] or match[2], int(match[3])
