"""`muster doctor`."""

import typer

from muster.cli.options import (
    AllNamespacesOption,
    ContextOption,
    KubeconfigOption,
    NamespaceOption,
    Output,
    OutputOption,
    SchedulerNamespaceOption,
)


def doctor(
    namespace: NamespaceOption = None,
    all_namespaces: AllNamespacesOption = False,
    output: OutputOption = Output.TABLE,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
    scheduler_namespace: SchedulerNamespaceOption = None,
) -> None:
    """Check the installation. The status is 1 if a check fails. With -n, only that one's pods."""
    from muster.cli.doctor.checks import examine
    from muster.cli.query import run_query

    only = None if all_namespaces else namespace
    report = run_query(
        lambda reader: examine(reader, only, scheduler_namespace), output, kubeconfig, context
    )
    raise typer.Exit(0 if report.healthy else 1)
