"""`muster usage`: the GPU time that the scheduler has stored."""

from enum import StrEnum
from typing import Annotated

import typer

from muster.cli.options import (
    ContextOption,
    KubeconfigOption,
    NamespaceOption,
    Output,
    SchedulerNamespaceOption,
)


class By(StrEnum):
    QUEUE = "queue"
    NAMESPACE = "namespace"


class Form(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def usage(
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="A time ago, such as 12h, or a date in UTC.")
    ] = "30d",
    by: Annotated[By, typer.Option(help="What each row is of, beside its model.")] = By.QUEUE,
    namespace: NamespaceOption = None,
    output: Annotated[
        Form, typer.Option("--output", "-o", help="The form of the output.")
    ] = Form.TABLE,
    scheduler_namespace: SchedulerNamespaceOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Show GPU-hours by model: used, borrowed, lost to eviction and held idle, with waits."""
    import time

    from muster.cli.query import Report, run_query
    from muster.cli.usage.report import parse_since, read_report
    from muster.cli.usage.spreadsheet import Spreadsheet
    from muster.kube.reading import Reader

    start = parse_since(since, time.time())

    async def query(reader: Reader) -> Report:
        report = await read_report(reader, scheduler_namespace, start, by, namespace)
        return Spreadsheet(report) if output is Form.CSV else report

    run_query(query, Output.JSON if output is Form.JSON else Output.TABLE, kubeconfig, context)
