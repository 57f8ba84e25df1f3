"""The client and its credentials, against a real API server."""

import asyncio
import base64
import json
import sys

import msgspec
import pytest
import yaml

from muster.kube import credentials as credentials_module
from muster.kube import writes
from muster.kube.client import STRATEGIC_PATCH, ApiError, Client, UnreachableError
from muster.kube.credentials import load_credentials
from muster.kube.wire.pods import read_pod
from muster.sandbox.nodes import node_manifest
from muster.sandbox.workspace import LOOPBACK
from muster.state.effects import DeletePod
from tests.support.manifests import pod
from tests.support.proxy import answer, cut_mid_line, hang, lose_answer

PLUGIN = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
with (folder / "runs").open("a") as runs:
    runs.write(".")
status = {"token": (folder / "token").read_text(), "expirationTimestamp": "2999-01-01T00:00:00Z"}
api = "client.authentication.k8s.io/v1"
print(json.dumps({"apiVersion": api, "kind": "ExecCredential", "status": status}))
"""


@pytest.fixture
def kubeconfig_with(cluster, tmp_path):
    def write(*, user=None, server=None):
        config = yaml.safe_load(cluster.kubeconfig.read_text())
        if user:
            config["users"][0]["user"] = user
        if server:
            config["clusters"][0]["cluster"] = {"server": cluster.plane.server, **server}
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        return tmp_path / "config"

    return write


@pytest.fixture
async def robot_token(cluster):
    await cluster.create(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "robot"}}
    )
    return await cluster.service_account_token("robot")


async def whoami(client):
    body = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return json.loads(body)["status"]["userInfo"]["username"].rpartition(":")[2]


async def test_a_strategic_patch_merges_conditions_by_type(cluster):
    await cluster.create(node_manifest("gpu-0"))
    patch = {"status": {"conditions": [{"type": "DiskPressure", "status": "False"}]}}

    body = await cluster.client.request(
        "PATCH", "/api/v1/nodes/gpu-0/status", patch, content_type=STRATEGIC_PATCH
    )

    assert {each["type"] for each in json.loads(body)["status"]["conditions"]} == {
        "Ready",
        "DiskPressure",
    }


async def test_a_refusal_carries_the_servers_words(cluster):
    with pytest.raises(ApiError) as raised:
        await cluster.client.request("GET", "/api/v1/nodes/absent")

    assert (raised.value.status, raised.value.retry_after_seconds) == (404, None)
    assert str(raised.value) == '404 NotFound: nodes "absent" not found'


async def test_a_plain_text_refusal_is_one_line_and_is_not_retried(proxy, proxied_client):
    proxy.inject(answer(429, "Slow\ndown.\n", {"Retry-After": "3"}))

    with pytest.raises(ApiError) as raised:
        await proxied_client.request("GET", "/version")

    assert str(raised.value) == "429 Too Many Requests: Slow down."
    assert raised.value.retry_after_seconds == 3
    assert len(proxy.calls) == 1


@pytest.mark.parametrize("fault", [hang, lose_answer, cut_mid_line])
async def test_a_write_with_no_whole_answer_is_not_repeated(proxy, proxied_client, fault):
    proxy.inject(fault)

    with pytest.raises(UnreachableError, match=r"^no answer from http://127\.0\.0\.1:\d+: \S"):
        await proxied_client.request(
            "POST", "/api/v1/nodes", node_manifest("gpu-0"), timeout_seconds=1
        )

    assert len(proxy.calls) == 1


async def test_the_servers_certificate_is_checked(cluster, kubeconfig_with):
    ca = {
        "certificate-authority-data": base64.b64encode(
            cluster.plane.certificate.read_bytes()
        ).decode()
    }
    trusting = await load_credentials(kubeconfig_with(server=ca))
    misnamed = await load_credentials(kubeconfig_with(server=ca | {"tls-server-name": "other"}))

    async with Client(trusting, connections=1) as client:
        assert await whoami(client) == "admin"
    async with Client(misnamed, connections=1) as client:
        with pytest.raises(UnreachableError, match="certificate verify failed"):
            await whoami(client)


async def test_a_bad_token_is_tried_twice_and_no_more(proxy, proxied_client):
    proxy.inject(answer(401))

    with pytest.raises(ApiError, match="401 Unauthorized"):
        await whoami(proxied_client)

    assert len(proxy.calls) == 2


async def test_a_token_file_is_read_again_as_it_ages(
    cluster, kubeconfig_with, robot_token, tmp_path, monkeypatch
):
    token = tmp_path / "token"
    token.write_text(cluster.plane.token + "\n")
    credentials = await load_credentials(kubeconfig_with(user={"tokenFile": "token"}))

    async with Client(credentials, connections=1) as client:
        token.write_text(robot_token)
        assert await whoami(client) == "admin"

        monkeypatch.setattr(credentials_module, "_TOKEN_LIFE_SECONDS", 0)
        assert await whoami(client) == "robot"

        token.unlink()
        assert await whoami(client) == "robot"


async def test_many_refusals_run_the_exec_plugin_once(cluster, kubeconfig_with, tmp_path):
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", PLUGIN, str(tmp_path)],
    }
    (tmp_path / "token").write_text("revoked")
    credentials = await load_credentials(kubeconfig_with(user={"exec": plugin}))
    (tmp_path / "token").write_text(cluster.plane.token)

    async with Client(credentials, connections=8) as client:
        names = await asyncio.gather(*(whoami(client) for _ in range(8)))

    assert names == ["admin"] * 8
    assert (tmp_path / "runs").read_text() == ".."


async def test_in_a_pod_the_service_account_is_used(cluster, robot_token, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("expired")
    (tmp_path / "namespace").write_text("gpu-system")
    (tmp_path / "ca.crt").write_bytes(cluster.plane.certificate.read_bytes())
    monkeypatch.setattr(credentials_module, "_SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", LOOPBACK)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.plane.port))

    credentials = await load_credentials(None)
    (tmp_path / "token").write_text(robot_token)

    assert credentials.namespace == "gpu-system"
    async with Client(credentials, connections=1) as client:
        assert await whoami(client) == "robot"
    assert (await load_credentials(cluster.kubeconfig)).namespace == cluster.namespace


async def test_a_fence_stops_the_second_request_of_an_eviction(cluster, proxy, proxied_client):
    victim = read_pod(msgspec.json.encode(await cluster.create(pod("victim"))))
    proxied_client.fence(lambda: not proxy.calls)

    await writes.mark_disrupted(proxied_client, DeletePod(victim, "To make room."), now=0)
    with pytest.raises(UnreachableError, match="lost the Lease"):
        await writes.delete(proxied_client, victim)

    assert [call.method for call in proxy.calls] == ["PATCH"]
    assert "deletionTimestamp" not in (await cluster.get("Pod", "victim"))["metadata"]


async def test_a_fence_stops_the_retry_after_a_401(proxy, proxied_client):
    proxy.inject(answer(401), times=1)
    proxied_client.fence(lambda: not proxy.calls)

    with pytest.raises(UnreachableError, match="lost the Lease"):
        await proxied_client.request("POST", "/api/v1/namespaces", {"metadata": {"name": "never"}})

    assert len(proxy.calls) == 1


async def test_a_call_after_the_client_has_closed_fails_like_any_other(cluster):
    """A term may begin while a standby is being stopped."""
    async with Client(cluster.credentials, connections=1) as client:
        pass

    with pytest.raises(UnreachableError, match="not sent"):
        await client.request("GET", "/api")
