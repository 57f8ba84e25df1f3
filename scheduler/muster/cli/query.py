"""Runs a read-only query on the cluster. Only the query's report goes to standard output."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Protocol, TypeVar

import anyio

from muster.cli.options import Output
from muster.cli.terminal import print_json, warn
from muster.kube.reading import Reader, open_reader


class Report(Protocol):
    """A struct whose fields are the command's JSON."""

    def print_tables(self) -> None: ...


R = TypeVar("R", bound=Report)


def run_query(
    query: Callable[[Reader], Awaitable[R]],
    output: Output,
    kubeconfig: Path | None,
    context: str | None,
) -> R:
    async def read() -> R:
        async with open_reader(kubeconfig, context) as reader:
            report = await query(reader)
        for gap in reader.gaps:
            warn(gap)
        return report

    with redirect_stdout(sys.stderr):  # What a library logs must not spoil the output.
        report = anyio.run(read)
    if output is Output.JSON:
        print_json(report)
    else:
        report.print_tables()
    return report
