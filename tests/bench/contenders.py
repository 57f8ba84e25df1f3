"""How each contender is started. All act as the administrator, whom the server never throttles."""

import sys
from contextlib import contextmanager

import yaml

from muster.sandbox.binaries import find_binary
from muster.sandbox.workspace import LOOPBACK, free_ports
from tests.bench import bind_only
from tests.bench.backlog import GPUS_PER_NODE, PODS_PATH
from tests.bench.bindings import RaceError
from tests.support.otlp import http_sink
from tests.support.service import MUSTER

MUSTER_NAME, KUBE_SCHEDULER, BIND_ONLY = "muster", "kube-scheduler", "bind-only"


@contextmanager
def run_muster(plane, *flags):
    (port,) = free_ports(1)
    command = [MUSTER, "run", "--kubeconfig", plane.kubeconfig, "--listen", f"{LOOPBACK}:{port}"]
    with http_sink() as sink:
        program = plane.workspace.start(MUSTER_NAME, [*command, *flags], env=sink.env)
        yield program
        _stop(program)
        if not sink.spans:
            raise RaceError("muster exported no traces, so their cost was not measured")


@contextmanager
def run_kube_scheduler(plane):
    path = plane.workspace.directory / "kube-scheduler.yaml"
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 100_000, "burst": 100_000},
        "profiles": [{"schedulerName": KUBE_SCHEDULER}],
    }
    path.write_text(yaml.safe_dump(config))
    command = [find_binary("kube-scheduler"), f"--config={path}", "--secure-port=0"]
    program = plane.workspace.start(KUBE_SCHEDULER, command, env={})
    yield program
    _stop(program)


@contextmanager
def run_bind_only(plane):
    arguments = [plane.server, plane.certificate, plane.token, PODS_PATH, str(GPUS_PER_NODE)]
    yield plane.workspace.start(BIND_ONLY, [sys.executable, bind_only.__file__, *arguments], env={})


def _stop(program):
    """Cleanly, so that it flushes its traces and releases its Lease."""
    program.process.terminate()
    program.process.wait(timeout=60)


CONTENDERS = {MUSTER_NAME: run_muster, KUBE_SCHEDULER: run_kube_scheduler, BIND_ONLY: run_bind_only}
