"""Runs stand-ins for job operators against the API server, on watches of their kinds."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Protocol

import anyio
import msgspec
import structlog
from anyio.abc import TaskStatus

from muster.kube.client import MERGE_PATCH, ApiError, Client
from muster.kube.credentials import load_credentials
from muster.kube.discovery import CRDS_PATH, api_path, served
from muster.kube.watch import Change, Removed, Watch
from muster.sandbox.control_plane import ControlPlane
from muster.sandbox.definitions import minimal_definition, plural
from muster.sandbox.retry import OUTDATED, retry
from muster.sandbox.webhook import Body, pod_webhook

log = structlog.get_logger()

_POLL_SECONDS = 0.05


class Operators(Protocol):
    """The stand-ins, which do no I/O. The simulator has them."""

    @property
    def api_versions(self) -> Mapping[str, str]:
        """Of each kind that they read."""

    @property
    def cluster_scoped(self) -> Collection[str]: ...

    @property
    def webhook_labels(self) -> Collection[str]: ...

    def put(self, body: Body) -> None: ...

    def remove(self, uid: str) -> None: ...

    def sync(self) -> Iterable[tuple[str, Body, Body | None, str]]:
        """Writes, each with a method, an object, a merge patch and a reason."""

    def admit(self, pod: Body) -> Body | None: ...


def report_malformed(body: Body, cause: str) -> None:
    name = body["metadata"].get("name")
    log.warning("the pretend operator skips an object", kind=body["kind"], name=name, cause=cause)


def object_path(operators: Operators, body: Body) -> str:
    """The collection that an object is created in."""
    kind, namespace = body["kind"], body["metadata"].get("namespace", "default")
    scope = "" if kind in operators.cluster_scoped else f"/namespaces/{namespace}"
    return f"{api_path(body['apiVersion'])}{scope}/{plural(kind)}"


async def define_kinds(client: Client, operators: Operators) -> None:
    """Returns once all are served. A definition that exists is left as it is."""
    custom = {kind: api for kind, api in operators.api_versions.items() if "." in api}
    for kind, api in custom.items():
        body = minimal_definition(api, kind, namespaced=kind not in operators.cluster_scoped)
        if await served(client, api, plural(kind), before=False) is None:
            await client.request("POST", CRDS_PATH, body)
    for kind, api in custom.items():
        while await served(client, api, plural(kind), before=False) is None:  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)


async def run_operators(
    plane: ControlPlane,
    operators: Operators,
    *,
    task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Run until cancelled. Their Jobs and StatefulSets need the real controllers."""
    credentials = await load_credentials(plane.kubeconfig)
    async with Client(credentials, connections=len(operators.api_versions) + 4) as client:
        await define_kinds(client, operators)
        driver = _Driver(client, operators)
        webhook = pod_webhook(client, plane, operators.webhook_labels, operators.admit)
        async with webhook, anyio.create_task_group() as tasks:
            watches = [
                Watch(client, f"{api_path(api)}/{plural(kind)}", partial(driver.observe, api, kind))
                for kind, api in operators.api_versions.items()
            ]
            for watch in watches:
                tasks.start_soon(watch.run)
            for watch in watches:
                await watch.synced.wait()
            task_status.started()
            await driver.run()


class _Driver:
    def __init__(self, client: Client, operators: Operators) -> None:
        self._client, self._operators = client, operators
        self._changed = anyio.Event()

    async def observe(self, api_version: str, kind: str, changes: list[Change]) -> None:
        header = {"apiVersion": api_version, "kind": kind}  # The items of a list lack it.
        for change in changes:
            if isinstance(change, Removed):
                self._operators.remove(change.uid)
            else:
                self._operators.put(msgspec.json.decode(change.raw) | header)
        self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed = anyio.Event()
            for method, target, patch, _ in self._operators.sync():
                await retry(partial(self._write, method, target, patch), "an operator will retry")

    async def _write(self, method: str, target: Body, patch: Body | None) -> None:
        """A change names the version that was seen, so an operator that lags does no harm."""
        collection, metadata = object_path(self._operators, target), target["metadata"]
        path = f"{collection}/{metadata['name']}"
        try:
            if method == "POST":
                await self._client.request(method, collection, target)
            elif patch:
                own = patch.get("metadata", {}) | {"resourceVersion": metadata["resourceVersion"]}
                path += "/status" if "status" in patch else ""
                body = patch | {"metadata": own}
                await self._client.request(method, path, body, content_type=MERGE_PATCH)
            else:
                options = {"preconditions": {"uid": metadata["uid"]}}
                await self._client.request(
                    method, path, options | {"propagationPolicy": "Background"}
                )
        except ApiError as error:
            if error.status in OUTDATED or not error.lasting:
                raise
            report_malformed(target, str(error))  # To retry it would hold up every other owner.
