"""`muster trace`: asks a running service for a gang's recent cycles, and draws them."""

from http import HTTPStatus
from http.client import HTTPException
from typing import Annotated
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import msgspec
import typer

from muster.cli.options import Output, OutputOption
from muster.cli.terminal import open_console, plain, print_json
from muster.cli.waterfall import waterfall
from muster.model.errors import InputError, quoted
from muster.runtime.traces.record import CycleRecord

_TIMEOUT_SECONDS = 10


class _ErrorReply(msgspec.Struct):
    message: str


def trace(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A gang or a lone pod; also NAMESPACE/NAME.")
    ],
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="The gang's namespace.")
    ] = "default",
    server: Annotated[
        str, typer.Option(metavar="URL", help="The leader's --listen address.")
    ] = "http://127.0.0.1:10251",
    output: OutputOption = Output.TABLE,
) -> None:
    """Draw a gang's recent scheduling cycles, with what each decided and why."""
    if "/" in name:
        namespace, name = name.split("/", 1)
    gang = quoted(f"{namespace}/{name}")
    if not namespace or not name:
        raise InputError(f"{gang} is not a gang's name: write NAME or NAMESPACE/NAME")
    cycles = fetch_cycles(server, namespace, name)
    if not cycles:
        raise InputError(
            f"no recent cycles for {gang}: check the name and the namespace "
            "(the history is short, and starts again with each leader)"
        )
    if output is Output.JSON:
        print_json(cycles)
    else:
        open_console().print(waterfall(cycles))


def fetch_cycles(server: str, namespace: str, name: str) -> list[CycleRecord]:
    """A gang's recent cycles, oldest first, from the service at the URL `server`."""
    if not server.startswith(("http://", "https://")):
        raise InputError(f"--server is {quoted(server)}, but must start with http:// or https://")
    path = "/".join(quote(part, safe="", errors="replace") for part in (namespace, name))
    # The server is a local process or a port-forward, which a proxy could not reach.
    opener = build_opener(ProxyHandler({}))
    try:
        with opener.open(f"{server.rstrip('/')}/traces/{path}", timeout=_TIMEOUT_SECONDS) as reply:
            return msgspec.json.decode(reply.read(), type=list[CycleRecord])
    except HTTPError as error:
        raise InputError(f"{quoted(server)} answered {_describe(error)}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{quoted(server)} did not answer with Muster's traces") from error
    except (OSError, HTTPException, ValueError) as error:
        cause = plain(str(error.reason if isinstance(error, URLError) else error))
        raise InputError(
            f"cannot reach Muster at {quoted(server)}: {cause} "
            "(in a cluster, run kubectl port-forward to the leader's port 10251)"
        ) from error


def _describe(error: HTTPError) -> str:
    with error:
        try:
            text = msgspec.json.decode(error.read(), type=_ErrorReply).message
        except (ValueError, OSError, HTTPException):
            text = error.reason
    hint = " (traces are on --listen, not --probe-listen)"
    return f"{error.code}: {plain(text)}{hint if error.code == HTTPStatus.NOT_FOUND else ''}"
