"""A mutating webhook for the pods that have one of some labels, as job operators install."""

import base64
import ssl
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias

import anyio
import msgspec
from aiohttp import web

from muster.kube.client import Client, KubeError
from muster.sandbox.control_plane import ControlPlane
from muster.sandbox.workspace import LOOPBACK, free_ports

Body: TypeAlias = dict[str, Any]

_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
_PODS = "/api/v1/namespaces/default/pods"
_NAME = "operators.sandbox.muster.dev"
_POLL_SECONDS = 0.05


@asynccontextmanager
async def pod_webhook(
    client: Client,
    plane: ControlPlane,
    labels: Collection[str],
    admit: Callable[[Body], Body | None],
) -> AsyncIterator[None]:
    """Serves with the API server's own certificate, which is valid for loopback."""
    called = anyio.Event()

    async def review(request: web.Request) -> web.Response:
        asked = (await request.json())["request"]
        answer = {"uid": asked["uid"], "allowed": True}
        if asked["dryRun"]:
            called.set()
        else:
            answer |= _verdict(admit(asked["object"]))
        header = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return web.json_response(header | {"response": answer})

    app = web.Application()
    app.router.add_post("/", review)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(plane.certificate, plane.certificate.with_suffix(".key"))
    runner, (port,) = web.AppRunner(app, access_log=None, shutdown_timeout=0), free_ports(1)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, port, ssl_context=tls).start()
        address = {"url": f"https://{LOOPBACK}:{port}/", "caBundle": plane.certificate.read_bytes()}
        await client.request("POST", _WEBHOOKS, _configuration(address, labels))
        while not called.is_set():  # The API server takes a moment to use a new webhook.
            metadata = {"name": "probe", "labels": dict.fromkeys(labels, "")}
            pod = {"metadata": metadata, "spec": {"containers": [{"name": "a", "image": "a"}]}}
            await client.request("POST", _PODS, pod, params={"dryRun": "All"})
            await anyio.sleep(_POLL_SECONDS)
        yield
    finally:
        with anyio.move_on_after(5, shield=True), suppress(KubeError):
            await runner.cleanup()
            await client.request("DELETE", f"{_WEBHOOKS}/{_NAME}")


def _verdict(pod: Body | None) -> Body:
    if pod is None:
        return {"allowed": False, "status": {"message": "its leader is not bound yet"}}
    patch = [
        {"op": "replace", "path": f"/{part}", "value": pod[part]} for part in ("metadata", "spec")
    ]
    return {
        "patchType": "JSONPatch",
        "patch": base64.b64encode(msgspec.json.encode(patch)).decode(),
    }


def _configuration(address: Body, labels: Iterable[str]) -> Body:
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["pods"],
        "operations": ["CREATE"],
    }
    webhooks = [
        {
            "name": f"{number}.{_NAME}",
            "clientConfig": address,
            "rules": [rule],
            "objectSelector": {"matchExpressions": [{"key": label, "operator": "Exists"}]},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        for number, label in enumerate(labels)
    ]
    return {"metadata": {"name": _NAME}, "webhooks": webhooks}
