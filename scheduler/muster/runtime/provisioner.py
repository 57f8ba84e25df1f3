"""Creates and deletes ProvisioningRequests and their PodTemplates, in a lane of its own.

Every name has a random part and is only ever created, so no object that a tenant has made is
overwritten, or cited in place of Muster's own.
"""

import re
import secrets
from collections.abc import Iterable
from functools import partial
from http import HTTPStatus

import structlog

from muster.kube import kinds
from muster.kube.client import Client, KubeError
from muster.kube.reading import collection_path
from muster.kube.wire.provisioning import manifests_for
from muster.model.provisioning import NAME_PREFIX
from muster.runtime.inbox import Inbox
from muster.runtime.lane import Lane, back_off_seconds
from muster.state.effects import CancelRequest, RequestNodes
from muster.state.events import RequestFailed
from muster.state.state import State

log = structlog.get_logger()

WIDTH = 2

_LONGEST_STEM = 40  # Autoscalers put a request's name in a label.


class Provisioner:
    def __init__(self, state: State, inbox: Inbox, client: Client) -> None:
        self.lane = Lane(WIDTH)
        self._state = state
        self._inbox = inbox
        self._client = client

    def put(self, effect: RequestNodes | CancelRequest) -> None:
        if isinstance(effect, RequestNodes):
            self.lane.put(effect.purpose.gang.namespace, partial(self._create, effect))
            return
        request = effect.request
        namespace, name = request.key.split("/")
        own = [each for each in request.templates if re.fullmatch(rf"{re.escape(name)}-\d+", each)]
        self._put_removal(namespace, name, own)

    async def _create(self, effect: RequestNodes) -> None:
        if not (self._client.may_write() and self._state.wants_request(effect.purpose)):
            return
        namespace, gang = effect.purpose.gang[:2]
        stem = re.findall("[a-z0-9]+", gang.lower()[:_LONGEST_STEM])
        name = NAME_PREFIX + "-".join([*stem, secrets.token_hex(5)])
        templates, request = manifests_for(effect, name)
        requests, created = collection_path(kinds.PROVISIONING_REQUEST, namespace), list[str]()
        try:
            for template in templates:  # First, since a request that lacks one fails for good.
                await self._client.request("POST", _templates_path(namespace), template)
                created.append(template["metadata"]["name"])
            await self._client.request("POST", requests, request)
        except KubeError as error:
            log.warning("write failed", write="RequestNodes", request=name, error=str(error))
            self._inbox.put(RequestFailed(effect.purpose, str(error), error.lasting))
            self._put_removal(namespace, None if error.lasting else name, created)
        else:
            log.info("asked for nodes", gang=str(effect.purpose.gang), request=name)

    def _put_removal(self, namespace: str, request: str | None, templates: Iterable[str]) -> None:
        requests = collection_path(kinds.PROVISIONING_REQUEST, namespace)
        paths = [f"{requests}/{request}"] if request else []
        paths += (f"{_templates_path(namespace)}/{name}" for name in templates)
        self.lane.put(namespace, partial(self._remove, namespace, paths))

    async def _remove(self, namespace: str, paths: list[str], failures: int = 0) -> None:
        for done, path in enumerate(paths if self._client.may_write() else ()):
            try:
                await self._client.request("DELETE", path, {})
            except KubeError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    continue
                log.warning("write failed", write="CancelRequest", path=path, error=str(error))
                if not error.lasting:
                    again = partial(self._remove, namespace, paths[done:], failures + 1)
                    delay = back_off_seconds(failures + 1, error)
                    self.lane.put(namespace, again, delay_seconds=delay)
                return


def _templates_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/podtemplates"
