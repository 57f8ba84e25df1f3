"""`muster get`. Each subcommand has a module that reads the cluster and builds a report."""

import typer

from muster.cli.options import (
    AllNamespacesOption,
    ContextOption,
    KubeconfigOption,
    NamespaceOption,
    Output,
    OutputOption,
)

get = typer.Typer(no_args_is_help=True, help="Show what is in a cluster, read with your rights.")


@get.command()
def gangs(
    namespace: NamespaceOption = None,
    all_namespaces: AllNamespacesOption = False,
    output: OutputOption = Output.TABLE,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """List the gangs of every dialect, and why they wait."""
    from muster.cli.get.gangs import list_gangs
    from muster.cli.query import run_query

    run_query(
        lambda reader: list_gangs(reader, namespace, all_namespaces=all_namespaces),
        output,
        kubeconfig,
        context,
    )


@get.command()
def gpus(
    namespace: NamespaceOption = None,
    all_namespaces: AllNamespacesOption = False,
    output: OutputOption = Output.TABLE,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """List each card with its slices and pods. With -n, name only that namespace's pods."""
    from muster.cli.get.gpus import list_gpus
    from muster.cli.query import run_query

    only = None if all_namespaces else namespace
    run_query(lambda reader: list_gpus(reader, only), output, kubeconfig, context)


@get.command()
def pending(
    namespace: NamespaceOption = None,
    all_namespaces: AllNamespacesOption = False,
    output: OutputOption = Output.TABLE,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """List all that waits, in the order in which each queue will start it."""
    from muster.cli.get.pending import list_pending
    from muster.cli.query import run_query

    run_query(
        lambda reader: list_pending(reader, namespace, all_namespaces=all_namespaces),
        output,
        kubeconfig,
        context,
    )


@get.command()
def queues(
    namespace: NamespaceOption = None,
    all_namespaces: AllNamespacesOption = False,
    output: OutputOption = Output.TABLE,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Show the tree of queues and their use. With -n, only those that a namespace may use."""
    from muster.cli.get.queues import list_queues
    from muster.cli.query import run_query

    only = None if all_namespaces else namespace
    run_query(lambda reader: list_queues(reader, only), output, kubeconfig, context)
