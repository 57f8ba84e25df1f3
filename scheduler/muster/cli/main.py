"""The `muster` command. Each command imports its heavy parts only when it runs."""

import gc
import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from muster.cli.agent import agent
from muster.cli.demo import demo
from muster.cli.doctor import doctor
from muster.cli.explain import explain
from muster.cli.get import get
from muster.cli.run import run
from muster.cli.simulate import simulate
from muster.cli.terminal import warn
from muster.cli.trace import trace
from muster.cli.usage import usage
from muster.model.errors import InputError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(run)
app.command()(demo)
app.command()(simulate)
app.command()(explain)
app.command()(doctor)
app.command()(trace)
app.command()(usage)
app.command()(agent)
app.add_typer(get, name="get")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("muster-scheduler"))
        raise typer.Exit


@app.callback()
def _options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """A Kubernetes gang scheduler for shared GPU clusters."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a name's letters.
    # Imports and plans make many objects and few cycles, so frequent collections only cost.
    gc.set_threshold(50_000, 20, 20)
    # Muster multiplies no matrices, and numpy would start a spinning thread on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="muster")
    except InputError as error:
        warn(str(error))
        sys.exit(1)
    finally:
        gc.freeze()  # The exit need not search every module for cycles.
