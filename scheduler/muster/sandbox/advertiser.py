"""Plays the GPU agent of every sliced pretend node: advertises the sizes that Muster asks for."""

from http import HTTPStatus

import anyio
import msgspec
import structlog

from muster.kube.client import MERGE_PATCH, ApiError, Client, KubeError
from muster.kube.watch import Change, Updated, Watch
from muster.kube.wire.common import Metadata, Wire
from muster.kube.wire.inventory import read_cards, wanted_sizes

log = structlog.get_logger()

_NODES = "/api/v1/nodes"
_RETRY_SECONDS = 0.5
_OVERTAKEN = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class _Status(Wire, frozen=True):
    allocatable: dict[str, str] = {}


class _Node(Wire, frozen=True):
    metadata: Metadata
    status: _Status = _Status()


async def run_advertiser(client: Client) -> None:
    """Run until cancelled."""

    async def observe(changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change, Updated):
                await _advertise(client, msgspec.json.decode(change.raw, type=_Node))

    await Watch(client, _NODES, observe).run()


async def _advertise(client: Client, node: _Node) -> None:
    cards = read_cards(node.metadata)
    wanted = {profile.resource_name for profile in wanted_sizes(node.metadata)}
    missing = wanted - node.status.allocatable.keys()
    if cards is None or cards.problem or not missing:
        return
    # As many of each size as the empty cards would hold. The ledger decides what really fits.
    offer = {resource: str(cards.free(resource)) for resource in missing}
    patch = {
        "metadata": {"resourceVersion": node.metadata.resource_version},
        "status": {"capacity": offer, "allocatable": offer},
    }
    path = f"{_NODES}/{node.metadata.name}/status"
    while True:
        try:
            await client.request("PATCH", path, patch, content_type=MERGE_PATCH)
            return
        except KubeError as error:
            if isinstance(error, ApiError) and error.status in _OVERTAKEN:
                return  # The watch will bring the newer version.
            log.warning("the pretend agent will retry", node=node.metadata.name, error=str(error))
        await anyio.sleep(_RETRY_SECONDS)
