"""Runs a kubeconfig's exec plugin as kubectl does.

The client library can run one too, but hides its login prompt, tells it nothing of the cluster,
and looks for it in the working folder. So the library gets only what the plugin returns.
"""

import math
import os
import subprocess
import time
from base64 import b64encode
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import anyio
import msgspec

from muster.kube.library import ConfigNode, FileOrData
from muster.model.errors import InputError, quoted

_CLUSTER_FIELDS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
_EXTENSION = "client.authentication.k8s.io/exec"


class _Plugin(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[dict[str, str]] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool | None = None
    interactive_mode: Literal["Never", "IfAvailable", "Always"] | None = None


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _Answer(msgspec.Struct):
    status: _Status


async def log_in(user: ConfigNode, cluster: ConfigNode) -> tuple[dict[str, str], float]:
    """The fields of a kubeconfig's user that its plugin yields, and how many seconds they last."""
    plugin = msgspec.convert(user.value["exec"], _Plugin)
    name = f"the exec plugin {quoted(plugin.command)}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise InputError(f"{name} needs a terminal")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    env = os.environ | {each["name"]: each.get("value", "") for each in plugin.env or ()}
    env["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    command = _folder(user) / plugin.command if "/" in plugin.command else plugin.command
    stdin = None if interactive else subprocess.DEVNULL
    try:
        done = await anyio.run_process(
            [command, *(plugin.args or ())], stdin=stdin, stderr=None, env=env
        )
        status = msgspec.json.decode(done.stdout, type=_Answer).status
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. {plugin.install_hint or ''}") from error
    except subprocess.CalledProcessError as error:
        raise InputError(f"{name} exited with status {error.returncode}") from error
    except msgspec.DecodeError as error:
        raise InputError(f"{name} printed no ExecCredential: {error}") from error

    fields = {"token": status.token} if status.token else {}
    if status.client_certificate_data and status.client_key_data:
        pems = {"certificate": status.client_certificate_data, "key": status.client_key_data}
        fields |= {f"client-{k}-data": b64encode(pem.encode()).decode() for k, pem in pems.items()}
    if not fields:
        raise InputError(f"{name} gave neither a token nor a certificate with its key")
    expires = status.expiration_timestamp
    return fields, expires.timestamp() - time.time() if expires else math.inf


def _cluster_info(cluster: ConfigNode) -> dict[str, Any]:
    stated = cluster.value
    authority = FileOrData(cluster, "certificate-authority", file_base_path=str(_folder(cluster)))
    extensions = {each["name"]: each["extension"] for each in stated.get("extensions", ())}
    fields = {key: stated.get(key) for key in _CLUSTER_FIELDS}
    fields |= {
        "certificate-authority-data": authority.as_data(),
        "config": extensions.get(_EXTENSION),
    }
    return {key: value for key, value in fields.items() if value}


def _folder(entry: ConfigNode) -> Path:
    return Path(str(entry.path)).absolute().parent
