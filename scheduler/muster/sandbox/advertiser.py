"""Stands in for the GPU agent of sliced pretend nodes: advertises the sizes that Muster wants."""

from functools import partial

import msgspec

from muster.kube.client import MERGE_PATCH, Client
from muster.kube.watch import Change, Updated, Watch
from muster.kube.wire.inventory import read_cards, wanted_sizes
from muster.model.wire import Metadata, Wire
from muster.sandbox.retry import retry

_NODES = "/api/v1/nodes"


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
    # As many of each size as the empty cards would hold. The scheduler decides what really fits.
    offer = {resource: str(cards.free(resource)) for resource in missing}
    patch = {
        "metadata": {"resourceVersion": node.metadata.resource_version},
        "status": {"capacity": offer, "allocatable": offer},
    }
    path = f"{_NODES}/{node.metadata.name}/status"
    write = partial(client.request, "PATCH", path, patch, content_type=MERGE_PATCH)
    await retry(write, "the pretend agent will retry", node=node.metadata.name)
