"""`muster explain`."""

from typing import Annotated

import typer

from muster.cli.completion import explainable_names
from muster.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    AllNamespacesOption,
    ContextOption,
    KubeconfigOption,
    NamespaceOption,
    Output,
    OutputOption,
    SchedulerNamespaceOption,
    TimeoutOption,
)


def explain(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="A gang, pod, Job or PodGroup, even one that was evicted and has gone. Also "
            "NAMESPACE/NAME, or KIND/NAME as in jobset/x.",
            autocompletion=explainable_names,
        ),
    ],
    namespace: NamespaceOption = None,
    all_namespaces: AllNamespacesOption = False,
    output: OutputOption = Output.TABLE,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
    scheduler_namespace: SchedulerNamespaceOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Say why something waits and what would start it, where it runs, and who evicted it."""
    from muster.cli.explain.diagnosis import diagnose
    from muster.cli.query import run_query
    from muster.kube.reading import EVERYWHERE

    scope = EVERYWHERE if all_namespaces else namespace or None
    run_query(
        lambda reader: diagnose(reader, name, scope, scheduler_namespace, timeout),
        output,
        kubeconfig,
        context,
    )
