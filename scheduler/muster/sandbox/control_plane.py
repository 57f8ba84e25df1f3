"""A real etcd and kube-apiserver on loopback, stopped and deleted when the `with` block ends.

Everything here blocks, so start the control plane before the event loop or on a thread.
"""

import http.client
import os
import secrets
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import yaml

from muster.sandbox.binaries import find_binary, require_demo_extra
from muster.sandbox.workspace import LOOPBACK, Program, Workspace, free_ports

_START_SECONDS = 120
_POLL_SECONDS = 0.05
_TOKENS = "tokens.csv"
_SIGNING_KEY = "service-accounts.key"


class ControlPlaneError(Exception):
    """A program of the control plane did not come up. The text is one line."""


class ControlPlane:
    """A running API server. Processes started in its `workspace` end with it."""

    def __init__(
        self, workspace: Workspace, port: int, etcd_url: str, flags: Sequence[str]
    ) -> None:
        self._flags = flags
        self.workspace = workspace
        self.etcd_url = etcd_url
        self.port = port
        self.server = f"https://{LOOPBACK}:{port}"
        self.certificate = workspace.directory / "apiserver.crt"
        self.token = secrets.token_hex()
        self.kubeconfig = self.write_kubeconfig("admin")

    def write_kubeconfig(
        self, name: str, *, token: str | None = None, namespace: str = "default"
    ) -> Path:
        """A kubeconfig for the bearer of `token`, by default the administrator."""
        cluster = {"server": self.server, "certificate-authority": str(self.certificate)}
        context = {"cluster": "sandbox", "user": name, "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token or self.token}}],
            "contexts": [{"name": "sandbox", "context": context}],
        }
        path = self.workspace.directory / f"{name}.kubeconfig"
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(config), encoding="utf-8")
        return path

    def start_api_server(self, port: int) -> Program:
        """Start a kube-apiserver on this control plane's etcd, without waiting for readiness."""
        flags = _apiserver_flags(self.workspace.directory, port, self.etcd_url)
        return _start(self.workspace, find_binary("kube-apiserver"), [*flags, *self._flags])

    def start_controllers(self, names: Iterable[str]) -> Program:
        """Run these controllers of the real kube-controller-manager.

        The others stay off: the node lifecycle controller would evict pods from pretend nodes.
        """
        return self.workspace.start(
            "kube-controller-manager",
            [
                find_binary("kube-controller-manager"),
                f"--kubeconfig={self.kubeconfig}",
                f"--controllers={','.join(names)}",
                "--leader-elect=false",
                "--secure-port=0",
                "--kube-api-qps=200",
                "--kube-api-burst=400",
            ],
        )


@contextmanager
def control_plane(api_server_flags: Sequence[str] = ()) -> Iterator[ControlPlane]:
    """Raises `BinariesUnavailableError` or `ControlPlaneError` if it cannot be started."""
    require_demo_extra("cryptography")
    find_binary("kube-apiserver")  # Any download happens before a process is started.
    etcd = find_binary("etcd")
    with Workspace() as workspace:
        port, etcd_port, peer_port = free_ports(3)
        etcd_url = f"http://{LOOPBACK}:{etcd_port}"
        plane = ControlPlane(workspace, port, etcd_url, api_server_flags)
        (workspace.directory / _TOKENS).write_text(f"{plane.token},admin,admin,system:masters\n")
        (workspace.directory / _SIGNING_KEY).write_bytes(_signing_key())
        programs = [
            _start(workspace, etcd, _etcd_flags(workspace.directory, etcd_url, peer_port)),
            plane.start_api_server(port),
        ]
        _wait(programs, lambda: _serves(plane, "/readyz"))
        _wait(programs, lambda: _serves(plane, "/api/v1/namespaces/default"))
        yield plane


def go_environment() -> dict[str, str]:
    """Only Go's own tuning, which keeps out ETCD_* settings and proxies meant for other things."""
    return {name: os.environ[name] for name in ("GOGC", "GOMAXPROCS") if name in os.environ}


def _start(workspace: Workspace, binary: Path, flags: list[str]) -> Program:
    try:
        return workspace.start(binary.name, [binary, *flags], env=go_environment())
    except OSError as error:
        raise ControlPlaneError(f"cannot run {binary}: {error.strerror}") from error


def _etcd_flags(directory: Path, url: str, peer_port: int) -> list[str]:
    peer_url = f"http://{LOOPBACK}:{peer_port}"
    return [
        f"--data-dir={directory / 'etcd'}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        "--unsafe-no-fsync",
    ]


def _apiserver_flags(directory: Path, port: int, etcd_url: str) -> list[str]:
    tokens, key = directory / _TOKENS, directory / _SIGNING_KEY
    return [
        f"--etcd-servers={etcd_url}",
        f"--cert-dir={directory}",
        f"--secure-port={port}",
        f"--bind-address={LOOPBACK}",
        f"--advertise-address={LOOPBACK}",
        "--endpoint-reconciler-type=none",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--allow-privileged",
        # These two admission plugins wait for controllers that do not run here.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    ]


def _signing_key() -> bytes:
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    return key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())


def _wait(programs: list[Program], ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not ready():
        for program in programs:
            if (code := program.process.poll()) is not None:
                ending = f"{program.name} exited with code {code}"
                raise ControlPlaneError(f"{ending}: {program.last_line}")
        if time.monotonic() > deadline:
            raise ControlPlaneError(f"kube-apiserver is not ready after {_START_SECONDS} s")
        time.sleep(_POLL_SECONDS)


def _serves(plane: ControlPlane, path: str) -> bool:
    try:
        tls = ssl.create_default_context(cafile=plane.certificate)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        connection = http.client.HTTPSConnection(LOOPBACK, plane.port, context=tls, timeout=5)
        with closing(connection):
            connection.request("GET", path, headers={"Authorization": f"Bearer {plane.token}"})
            return connection.getresponse().status == http.HTTPStatus.OK
    except (OSError, http.client.HTTPException):
        return False
