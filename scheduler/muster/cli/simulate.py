"""`muster simulate`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console

from muster.cli.options import (
    ConfigOption,
    Output,
    OutputOption,
    checked_scheduler_names,
    load_framework,
)
from muster.cli.terminal import plain, print_table

if TYPE_CHECKING:
    from muster.simulator.simulation import Fate


def simulate(
    filename: Annotated[
        list[Path],
        typer.Option(
            "--filename", "-f", metavar="PATH", help="A file or folder of manifests, or -."
        ),
    ],
    more: Annotated[list[Path] | None, typer.Argument(metavar="[PATH]...", hidden=True)] = None,
    config: ConfigOption = None,
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A schedulerName to answer to. [default: muster, and each dialect's usual name]",
        ),
    ] = None,
    output: OutputOption = Output.TABLE,
) -> None:
    """Place the pods in manifests on the nodes in them, on a virtual clock."""
    from muster.kube.dialects.membership import ADAPTERS
    from muster.simulator.admission import admit
    from muster.simulator.manifests import read_manifests
    from muster.simulator.simulation import Simulation

    usual = ["muster", *(name for each in ADAPTERS.values() for name in each.usual_schedulers)]
    simulation = Simulation(
        load_framework(config), checked_scheduler_names(scheduler_name or usual)
    )
    admitted = admit(read_manifests([*filename, *(more or ())]))
    for kind, count in admitted.ignored.items():
        Console(stderr=True).print(
            plain(f"muster: ignoring {count} of kind {kind}"), soft_wrap=True
        )

    fates = simulation.run(admitted.events)
    summary = {
        "nodes": len(simulation.state.books.ledger.rows),
        "pods": len(fates),
        "bound": sum(fate.node is not None for fate in fates),
        "pending": sum(fate.node is None for fate in fates),
        "seconds": simulation.seconds,
    }
    if output is Output.JSON:
        document = msgspec.json.encode({"pods": fates, "summary": summary})
        sys.stdout.buffer.write(msgspec.json.format(document) + b"\n")
    else:
        print_fates(fates)
        print(f"\n{summary['bound']} of {len(fates)} pods bound; nodes: {summary['nodes']}")


def print_fates(fates: Iterable["Fate"]) -> None:
    rows = [
        (
            fate.namespace,
            fate.name,
            fate.node or "-",
            "-" if fate.bound_at_seconds is None else f"{fate.bound_at_seconds:.10g}s",
            fate.reason or "",
        )
        for fate in fates
    ]
    print_table(("NAMESPACE", "NAME", "NODE", "BOUND AT", "REASON"), rows)
