"""Choosing and reading a kubeconfig. Nothing here connects to a server."""

import math
import os
import sys

import pytest
import yaml

from muster.kube.credentials import load_credentials
from muster.model.errors import InputError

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


def plugin(*command):
    return {"exec": {"apiVersion": "v1", "command": command[0], "args": list(command[1:])}}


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
        (kubeconfig(user=plugin(sys.executable, "-c", "exit('log\\nin')")), "log in"),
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
