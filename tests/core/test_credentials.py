"""Choosing and reading a kubeconfig. Nothing here connects to a server."""

import json
import math
import os
import sys
import time
from types import SimpleNamespace

import pytest
import yaml

from muster.kube import credentials as credentials_module
from muster.kube.credentials import load_credentials
from muster.model.errors import InputError
from muster.model.wire import timestamp

SERVER = "https://127.0.0.1:6443"
SECRET = "s3cr3t"


def kubeconfig(name="main", *, cluster=None, user=None, context=None, **top):
    return yaml.safe_dump(
        {
            "current-context": name,
            "clusters": [{"name": name, "cluster": {"server": SERVER, **(cluster or {})}}],
            "users": [{"name": name, "user": {"token": SECRET} if user is None else user}],
            "contexts": [
                {"name": name, "context": {"cluster": name, "user": name, **(context or {})}}
            ],
            **top,
        }
    )


def plugin(*command, **fields):
    return {
        "exec": {"apiVersion": "v1", "command": command[0], "args": list(command[1:]), **fields}
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kube:config"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_any_editors_file_is_read(path, encoding, newline):
    path.write_text("# équipe\n" + kubeconfig(), encoding=encoding, newline=newline)

    credentials = await load_credentials(path)

    assert (credentials.server, credentials.namespace) == (SERVER, "default")
    assert credentials.authorization == f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file or directory"),
        ("", "no current-context is set"),
        ("\x00\x01", "not YAML"),
        (f"users:\n  token: {SECRET}: [", "not YAML (line 2)"),
        ("just words", "not a kubeconfig"),
        (kubeconfig(contexts="main"), "$.contexts"),
        (kubeconfig(contexts=None), "there is no context named 'main'"),
        (kubeconfig(context={"cluster": "other"}), "there is no cluster named 'other'"),
        (kubeconfig(context={"user": "other"}), "there is no user named 'other'"),
        (kubeconfig(cluster={"server": None}), "cluster 'main' has no server"),
        (kubeconfig(cluster={"server": 6443}), "is not an http or https URL"),
        (kubeconfig(cluster={"server": "127.0.0.1:6443"}), "is not an http or https URL"),
        (kubeconfig(cluster={"server": "https://127.0.0.1:port"}), "is not an http or https URL"),
        (kubeconfig(cluster={"certificate-authority": "absent.crt"}), "absent.crt"),
        (kubeconfig(cluster={"certificate-authority-data": "x"}), "certificate or key"),
        (kubeconfig(cluster={"certificate-authority-data": "eHl6"}), "certificate or key"),
        (kubeconfig(user={"client-certificate-data": "eHl6"}), "certificate or key"),
        (kubeconfig(user={"tokenFile": "absent.token"}), "absent.token"),
        (kubeconfig(user={"token": f"{SECRET}\nmore"}), "the token holds a line break"),
        (kubeconfig(user={"token": SECRET, "as": "someone"}), "impersonation"),
        (kubeconfig(user=plugin("/absent/login")), "/absent/login"),
        (kubeconfig(user=plugin(sys.executable, "-c", "exit(3)")), "exited with status 3"),
        (kubeconfig(user=plugin("echo", SECRET)), "printed no ExecCredential"),
        (kubeconfig(user=plugin("echo", '{"status": {}}')), "neither a token nor a certificate"),
        (kubeconfig(user=plugin("absent-login", installHint="Get it\nhere")), "Get it here"),
        (kubeconfig(user=plugin("true", interactiveMode="Always")), "needs a terminal"),
        (kubeconfig(cluster={"proxy-url": f"socks5://me:{SECRET}@127.0.0.1"}), "proxy is socks5"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_file_gives_one_line_and_no_secret(path, text, cause, caplog):
    if text is not None:
        path.write_text(text)

    with pytest.raises(InputError) as raised:
        await load_credentials(path)

    (line,) = str(raised.value).splitlines()
    assert line.startswith(f"kubeconfig {path}: ")
    assert cause in line
    assert SECRET not in line
    assert not caplog.records


async def test_an_exec_plugin_is_found_prompts_and_is_told_of_the_cluster(path, capfd):
    script = path.with_name("login")
    script.write_text("""#!/bin/sh
echo "Open this page" >&2
echo "$KUBERNETES_EXEC_INFO" > "$0.info"
printf '{"status": {"token": "%s-%s"}}' "$1" "$TEAM"
""")
    script.chmod(0o700)
    path.with_name("ca").write_text("authority")
    user = plugin("./login", "a", env=[{"name": "TEAM", "value": "b"}], provideClusterInfo=True)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "gpus"}}
    cluster = {"server": "http://127.0.0.1", "certificate-authority": "ca"}
    path.write_text(kubeconfig(user=user, cluster=cluster | {"extensions": [extension]}))

    assert (await load_credentials(path)).authorization == "Bearer a-b"
    assert "Open this page" in capfd.readouterr().err
    assert json.loads(path.with_name("login.info").read_text())["spec"] == {
        "interactive": False,
        "cluster": {
            "server": "http://127.0.0.1",
            "certificate-authority-data": "YXV0aG9yaXR5",
            "config": {"audience": "gpus"},
        },
    }


@pytest.mark.parametrize(
    ("life", "age", "stale"),
    [(900, 600, False), (900, 901, True), (-60, 0, False), (None, 1e6, False)],
)
async def test_a_plugins_token_is_kept_until_it_expires(path, monkeypatch, life, age, stale):
    status = {"token": SECRET, "expirationTimestamp": life and timestamp(time.time() + life)}
    path.write_text(kubeconfig(user=plugin("echo", json.dumps({"status": status}))))
    credentials = await load_credentials(path)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + age)
    monkeypatch.setattr(credentials_module, "time", later)

    assert (credentials.stale, credentials.copy().stale) == (stale, stale)


async def test_in_a_pod_a_kubeconfig_comes_first(path, monkeypatch):
    path = path.with_name("config")
    path.write_text(kubeconfig())
    monkeypatch.setenv("KUBECONFIG", str(path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")

    assert (await load_credentials(None)).authorization == f"Bearer {SECRET}"


async def test_ambient_files_merge_as_for_kubectl(tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "nested" / "second"
    second.parent.mkdir()
    first.write_text(kubeconfig("a", context={"namespace": "team-a"}))
    second.write_text(kubeconfig("b", user={"tokenFile": "token"}))
    second.with_name("token").write_text("beside the second\n")
    monkeypatch.setenv(
        "KUBECONFIG", os.pathsep.join(map(str, [tmp_path / "absent", first, second]))
    )

    assert (await load_credentials(None)).namespace == "team-a"
    assert (await load_credentials(None, "b")).authorization == "Bearer beside the second"


async def test_the_home_folder_comes_last(tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube" / "config").write_text(kubeconfig(context={"namespace": "home"}))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG")

    assert (await load_credentials(None)).namespace == "home"


async def test_switching_context_later_does_not_change_our_token(path):
    path.write_text(kubeconfig())
    credentials = await load_credentials(path)

    path.write_text(kubeconfig("other", user={"token": "for another cluster"}))
    await credentials.reload(used_at=math.inf)

    assert credentials.authorization == f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("api.example.com", "", True),
        ("api.example.com", ".example.com", False),
        ("192.0.2.1", "198.51.100.0/24", True),
        ("192.0.2.1", "example.com, 192.0.2.0/24", False),
        ("127.0.0.1", "", False),
    ],
)
async def test_proxy_variables_apply_as_for_kubectl(path, monkeypatch, host, no_proxy, proxied):
    path.write_text(kubeconfig(cluster={"server": f"https://{host}"}))
    monkeypatch.setenv("https_proxy", "http://proxy.example.com")
    monkeypatch.setenv("no_proxy", no_proxy)

    proxy = (await load_credentials(path)).configuration.proxy

    assert proxy == ("http://proxy.example.com" if proxied else None)
