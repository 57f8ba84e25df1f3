"""What the agent knows of its node: cards, pods and the Node object, and when any has changed."""

from collections.abc import Callable
from typing import TypeVar

import anyio
import msgspec
import structlog

from muster.agent.kubelet import Kubelet, KubeletError
from muster.agent.leftovers import Leftovers
from muster.agent.steering import Occupancy, RefusalError, chosen_cards
from muster.agent.tenants import Tenant, read_tenant
from muster.kube.client import Client, KubeError
from muster.kube.watch import Change, Updated, Watch
from muster.kube.wire.common import Metadata, Wire, object_key
from muster.kube.wire.inventory import Card, wanted_sizes
from muster.kube.wire.nesting import at_any_depth

log = structlog.get_logger()

# The kubelet admits no other pod while it waits for an answer.
_PATIENCE_SECONDS = 4
_RETRY_SECONDS = 0.1
_LIST_SECONDS = 10

_T = TypeVar("_T")


class _Node(Wire, frozen=True):
    metadata: Metadata


class _Pods(Wire, frozen=True):
    items: list[msgspec.Raw] | None = None


class NodeView:
    def __init__(self, name: str, client: Client, kubelet: Kubelet) -> None:
        self.cards: tuple[Card, ...] = ()
        self.node: Metadata | None = None
        self.changed = anyio.Event()
        self.leftovers = Leftovers()
        self._client = client
        self._kubelet = kubelet
        self._tenants: dict[str, Tenant] = {}
        self._strays: set[tuple[str, str]] = set()
        self._pods_path = f"/api/v1/pods?fieldSelector=spec.nodeName={name}"
        self.watches = (
            Watch(client, f"/api/v1/nodes?fieldSelector=metadata.name={name}", self._note_node),
            Watch(client, self._pods_path, self._note_pods),
        )

    def resources(self) -> set[str]:
        """What the scheduler has asked for, and what live pods use."""
        wanted = wanted_sizes(self.node) if self.node else ()
        live = (tenant for tenant in self._tenants.values() if not tenant.ended)
        return {size.resource_name for size in wanted}.union(*(each.resources for each in live))

    async def strays(self) -> set[tuple[str, str]]:
        """Each (card, pod) that no annotation accounts for. Without news, the last answer holds."""
        try:
            held = await self._kubelet.holdings()
            found = Occupancy(self.cards, list(self._tenants.values()), held).strays()
            if found - self._strays:
                # A pod that was only coming or going looks stray in one reading, but not in both.
                tenants = await self._list_tenants()
                found &= Occupancy(self.cards, tenants, await self._kubelet.holdings()).strays()
        except (KubeError, KubeletError) as error:
            log.debug("cannot compare pods with their devices", error=str(error))
            return self._strays
        for card, pod in found - self._strays:
            log.warning("a pod holds a card that Muster did not give it", pod=pod, card=card)
        self._strays = found
        return found

    async def decide(self, question: Callable[[Occupancy], _T]) -> _T:
        """Answer from fresh readings, giving a passing conflict or outage a moment to clear."""
        with anyio.move_on_after(_PATIENCE_SECONDS):
            while True:
                try:
                    tenants = await self._list_tenants()
                    return question(Occupancy(self.cards, tenants, await self._kubelet.holdings()))
                except (RefusalError, KubeError, KubeletError) as error:
                    log.debug("cannot answer the kubelet yet", error=str(error))
                await anyio.sleep(_RETRY_SECONDS)
        return question(await self._best_reading())

    async def _best_reading(self) -> Occupancy:
        """One source may be missing, since a refusal fails a pod for good, but not both."""
        try:
            held = await self._kubelet.holdings()
        except KubeletError:
            held = None
        try:
            tenants = await self._list_tenants()
        except KubeError as error:
            if held is None:
                raise RefusalError(f"cannot read this node's pods: {error}") from error
            # The watch may be behind, so only pods that the kubelet lists can be the caller.
            tenants = [each for each in self._tenants.values() if each.key in held]
        return Occupancy(self.cards, tenants, held or {})

    async def _list_tenants(self) -> list[Tenant]:
        """A consistent read: the watch may not have delivered the pod that is being admitted."""
        body = await self._client.request("GET", self._pods_path, timeout_seconds=_LIST_SECONDS)
        pods = at_any_depth(msgspec.json.Decoder(_Pods).decode, body)
        return [at_any_depth(read_tenant, raw) for raw in pods.items or ()]

    async def _note_node(self, changes: list[Change]) -> None:
        if isinstance(last := changes[-1], Updated):
            self.node = msgspec.json.decode(last.raw, type=_Node).metadata
        else:
            self.node = None
        self.changed.set()

    async def _note_pods(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change, Updated):
                tenant = at_any_depth(read_tenant, change.raw)
                self._tenants[tenant.key] = tenant
            elif gone := self._tenants.pop(object_key(change.namespace, change.name), None):
                strayed_to = {card for card, pod in self._strays if pod == gone.key}
                self.leftovers.add(gone, strayed_to or set(chosen_cards(gone, self.cards)))
        self.changed.set()
