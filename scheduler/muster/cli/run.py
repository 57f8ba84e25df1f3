"""`muster run`."""

import gc
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from muster.cli.options import (
    ConfigOption,
    GangsFromOwnersOption,
    KubeconfigOption,
    checked_scheduler_names,
)
from muster.model.errors import InputError, quoted
from muster.model.scheduler_names import MUSTER

if TYPE_CHECKING:
    from muster.framework.config import Config
    from muster.state.events import Event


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
        checked_scheduler_names(scheduler_name or [MUSTER]),
        Address(*_address("--listen", listen)),
        Address(*_address("--probe-listen", probe_listen)) if probe_listen else None,
        leader_elect=not no_leader_elect,
        forecast=_forecast,
        config=config,
        gangs_from_owners=gangs_from_owners,
    )
    service.run(settings)


def _forecast(
    objects: "list[Event]",
    config: "Config",
    scheduler_names: tuple[str, ...],
    now: float,
    give_way: Callable[[], float],
    has_time: Callable[[], bool],
) -> dict[str, float]:
    """The service's `Forecast`. It imports the simulator late, so that start-up need not."""
    from muster.simulator.cluster_copy import ClusterCopy
    from muster.simulator.forecast import expected_starts

    return expected_starts(ClusterCopy(objects, config, scheduler_names, now, give_way), has_time)


def _address(flag: str, text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([-\w.]*)):([0-9]{1,5})", text, re.ASCII)
    if match is None or int(match[3]) > 65535:
        raise InputError(f"{flag} is {quoted(text)}, but must be HOST:PORT")
    return match[1] or match[2], int(match[3])
