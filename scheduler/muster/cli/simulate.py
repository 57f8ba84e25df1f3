"""`muster simulate`."""

import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from muster.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    ConfigOption,
    ContextOption,
    GangsFromOwnersOption,
    KubeconfigOption,
    Output,
    OutputOption,
    SchedulerNamespaceOption,
    TimeoutOption,
    checked_scheduler_names,
    load_framework,
)
from muster.cli.terminal import print_json, print_table, warn
from muster.model.errors import InputError
from muster.model.scheduler_names import MUSTER

if TYPE_CHECKING:
    from muster.framework import Framework
    from muster.simulator.admission import Admitted
    from muster.simulator.manifests import Manifest
    from muster.simulator.simulation import Fate, Simulation
    from muster.state.events import Event


def simulate(
    filename: Annotated[
        list[Path] | None,
        typer.Option(
            "--filename", "-f", metavar="PATH", help="A file or folder of manifests, or -."
        ),
    ] = None,
    more: Annotated[list[Path] | None, typer.Argument(metavar="[PATH]...", hidden=True)] = None,
    config: ConfigOption = None,
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A schedulerName to answer to. [default: muster, and each dialect's usual name]",
        ),
    ] = None,
    gangs_from_owners: GangsFromOwnersOption = False,
    output: OutputOption = Output.TABLE,
    from_cluster: Annotated[
        bool,
        typer.Option("--from-cluster", help="Apply them to a read-only copy of the live cluster."),
    ] = False,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="For objects that name none."),
    ] = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
    scheduler_namespace: SchedulerNamespaceOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Place the pods in manifests on the nodes in them or in a cluster, on a virtual clock."""
    if not (filename or (from_cluster and config)):
        raise typer.BadParameter(
            "it is needed, except for --from-cluster --config", param_hint="-f"
        )
    paths = [*(filename or ()), *(more or ())]
    names = checked_scheduler_names(scheduler_name or [])
    if from_cluster:
        from muster.cli.query import run_query
        from muster.cli.what_if import WhatIfOptions, simulate_on_copy

        options = WhatIfOptions(
            paths, namespace, config, names, scheduler_namespace, timeout, gangs_from_owners
        )
        run_query(lambda reader: simulate_on_copy(reader, options), output, kubeconfig, context)
    elif namespace or context or kubeconfig or scheduler_namespace:
        flags = "--namespace, --context, --kubeconfig and --scheduler-namespace"
        raise InputError(f"{flags} need --from-cluster")
    else:
        _simulate_offline(paths, config, names, output, gangs_from_owners=gangs_from_owners)


def _simulate_offline(
    paths: list[Path],
    config: Path | None,
    names: list[str],
    output: Output,
    *,
    gangs_from_owners: bool,
) -> None:
    from muster.kube.dialects.membership import ADAPTERS
    from muster.simulator.simulation import MOST_LATER_PODS, Simulation

    usual = [MUSTER, *(name for each in ADAPTERS.values() for name in each.usual_schedulers)]
    with redirect_stdout(sys.stderr):  # What a plugin prints or logs must not spoil the output.
        framework = load_framework(config, gangs_from_owners=gangs_from_owners)
        simulation = Simulation(framework, names or usual)
        events = admitted(read_files(paths), framework).events
        warn_about_config(framework, events)
        fates = simulation.run(events)
    summary = summary_of(simulation, fates, simulation.lost_gpu_hours.values())
    summary |= {"seconds": simulation.seconds, "cutShort": simulation.cut_short}
    for line in simulation.unresumed():
        warn(line)
    if simulation.cut_short:
        warn(f"owners create no more pods after {MOST_LATER_PODS:,}, so the run was cut short")
    if output is Output.JSON:
        print_json({"pods": fates, "summary": summary})
    else:
        print_fates(fates)
        lost = lost_hours(summary["lostGpuHours"]) if simulation.lost_gpu_hours else ""
        print(f"\n{summary['bound']} of {len(fates)} pods bound; nodes: {summary['nodes']}{lost}")


def summary_of(
    simulation: "Simulation", fates: "list[Fate]", lost_gpu_hours: Iterable[float]
) -> dict[str, float]:
    bound = sum(fate.node is not None for fate in fates)
    return {
        "nodes": len(simulation.state.views.rows),
        "pods": len(fates),
        "bound": bound,
        "pending": len(fates) - bound,
        "seconds": max((fate.bound_at_seconds or 0.0 for fate in fates), default=0.0),
        "lostGpuHours": round(sum(lost_gpu_hours), 6),
    }


def lost_hours(hours: float) -> str:
    return f"; GPU-hours lost to eviction: {hours:.2f}"


def read_files(paths: list[Path]) -> list["Manifest"]:
    from muster.simulator.manifests import read_manifests

    manifests = read_manifests(paths)
    sources = {each.source for each in manifests}
    for path in paths:
        if not any(Path(source).is_relative_to(path) for source in sources):
            warn(f"there are no objects in {path}")
    return manifests


def admitted(
    manifests: list["Manifest"], framework: "Framework", surroundings: Sequence["Manifest"] = ()
) -> "Admitted":
    from muster.simulator.admission import admit

    result = admit(manifests, surroundings, framework, time.time())
    for kind, count in result.ignored.items():
        warn(f"ignoring {count} of kind {kind}")
    return result


def warn_about_config(framework: "Framework", events: Sequence["Event"]) -> None:
    from muster.framework.policies import policy_warnings
    from muster.model.queues import Queue
    from muster.state.events import EntryUpdated

    has_queues = any(isinstance(e, EntryUpdated) and isinstance(e.entry, Queue) for e in events)
    for warning in policy_warnings(framework.missing_policies, has_queues=has_queues):
        warn(warning)


def print_fates(fates: Sequence["Fate"]) -> None:
    sliced, claimed = any(fate.gpu for fate in fates), any(fate.devices for fate in fates)
    rows = [
        (
            fate.namespace,
            fate.name,
            fate.node or "-",
            *([fate.gpu or "-"] if sliced else []),
            *([",".join(each.rpartition("/")[2] for each in fate.devices) or "-"] * claimed),
            "-" if fate.bound_at_seconds is None else f"{fate.bound_at_seconds:.10g}s",
            fate.reason or "",
        )
        for fate in fates
    ]
    places = ["NODE", *["CARD"] * sliced, *["DEVICES"] * claimed]
    print_table(("NAMESPACE", "NAME", *places, "BOUND AT", "REASON"), rows)
