import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import pytest
import typer
from typer.testing import CliRunner

from muster.cli.trace import trace
from muster.model.errors import InputError
from tests.traces.cycles import cycle


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        status, body = self.server.answer
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.paths = []
        server.answer = 200, msgspec.json.encode([cycle(outcome="waiting"), cycle()])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def muster_trace(server, *arguments):
    app = typer.Typer()
    app.command()(trace)
    return CliRunner().invoke(app, ["--server", server, *arguments], catch_exceptions=False).output


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        (["train"], "/traces/default/train"),
        (["train", "-n", "ml"], "/traces/ml/train"),
        (["ml/train"], "/traces/ml/train"),
        (["ml/a/b?c #"], "/traces/ml/a%2Fb%3Fc%20%23"),
    ],
)
def test_it_draws_the_gangs_cycles(service, arguments, path):
    screen = muster_trace(f"{service.url}/", *arguments)
    assert service.paths == [path]
    assert screen.index("ml/train  waiting") < screen.index("ml/train  bound")


@pytest.mark.parametrize(
    ("status", "body", "complaint"),
    [
        (200, b"[]", "no recent cycles for 'default/train'"),
        (200, b"<html>", "did not answer with Muster's traces"),
        (503, b'{"message": "the leader is muster-0\\n"}', r"503: the leader is muster-0\\n"),
        (404, b"nothing here", "404: Not Found .*not --probe-listen"),
    ],
)
def test_an_answer_without_cycles_is_explained(service, status, body, complaint):
    service.answer = status, body
    with pytest.raises(InputError, match=complaint):
        muster_trace(service.url, "train")


def test_an_unreachable_server_suggests_a_port_forward():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"cannot reach Muster.*port-forward"):
            muster_trace(f"http://127.0.0.1:{not_listening.getsockname()[1]}", "train")


def test_bad_arguments_are_refused_before_any_request(service):
    with pytest.raises(InputError, match="must start with http"):
        muster_trace(service.url.removeprefix("http://"), "train")
    with pytest.raises(InputError, match="not a gang's name"):
        muster_trace(service.url, "ml/")
    assert service.paths == []
