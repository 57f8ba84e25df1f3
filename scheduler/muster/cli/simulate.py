"""`muster simulate`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from muster.cli.options import (
    ConfigOption,
    Output,
    OutputOption,
    checked_scheduler_names,
    load_framework,
)
from muster.cli.terminal import print_json, print_table, warn

if TYPE_CHECKING:
    from muster.simulator.simulation import Fate
    from muster.state.events import Event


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
    from muster.simulator.simulation import Simulation

    usual = ["muster", *(name for each in ADAPTERS.values() for name in each.usual_schedulers)]
    names = checked_scheduler_names(scheduler_name or usual)
    with redirect_stdout(sys.stderr):  # What a plugin prints or logs must not spoil the output.
        simulation = Simulation(load_framework(config), names)
        fates = simulation.run(_read([*filename, *(more or ())]))
    summary = {
        "nodes": len(simulation.state.books.ledger.rows),
        "pods": len(fates),
        "bound": sum(fate.node is not None for fate in fates),
        "pending": sum(fate.node is None for fate in fates),
        "seconds": simulation.seconds,
    }
    if output is Output.JSON:
        print_json({"pods": fates, "summary": summary})
    else:
        print_fates(fates)
        print(f"\n{summary['bound']} of {len(fates)} pods bound; nodes: {summary['nodes']}")


def _read(paths: list[Path]) -> list["Event"]:
    from muster.simulator.admission import admit
    from muster.simulator.manifests import read_manifests

    manifests = read_manifests(paths)
    admitted = admit(manifests)
    sources = {each.source for each in manifests}
    for path in paths:
        if not any(Path(source).is_relative_to(path) for source in sources):
            warn(f"there are no objects in {path}")
    for kind, count in admitted.ignored.items():
        warn(f"ignoring {count} of kind {kind}")
    return admitted.events


def print_fates(fates: Sequence["Fate"]) -> None:
    sliced = any(fate.gpu for fate in fates)
    rows = [
        (
            fate.namespace,
            fate.name,
            fate.node or "-",
            *([fate.gpu or "-"] if sliced else []),
            "-" if fate.bound_at_seconds is None else f"{fate.bound_at_seconds:.10g}s",
            fate.reason or "",
        )
        for fate in fates
    ]
    print_table(
        ("NAMESPACE", "NAME", "NODE", *(["CARD"] if sliced else []), "BOUND AT", "REASON"), rows
    )
