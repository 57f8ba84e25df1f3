"""Retries the API writes of the pretend kubelet, agent and operators."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import anyio
import structlog

from muster.kube.client import KubeError

log = structlog.get_logger()

_RETRY_SECONDS = 0.5
OUTDATED = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


async def retry(write: Callable[[], Awaitable[object]], warning: str, **fields: str) -> None:
    """Gives up if the object is gone or has changed, since a watch will report that."""
    while True:
        try:
            await write()
            return
        except KubeError as error:
            if error.status in OUTDATED:
                return
            log.warning(warning, **fields, error=str(error))
        await anyio.sleep(_RETRY_SECONDS)
