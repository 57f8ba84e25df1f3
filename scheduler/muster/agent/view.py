"""What the agent knows of its node: cards, pods and the Node object, and when any has changed."""

from collections.abc import Callable
from typing import TypeVar

import anyio
import msgspec
import structlog

from muster.agent.allocator import Allocator, RefusalError, chosen_cards
from muster.agent.deleted_pods import DeletedPods
from muster.agent.kubelet import Kubelet, KubeletError
from muster.agent.pods import NodePod, read_node_pod
from muster.kube.client import Client, KubeError
from muster.kube.watch import Change, Updated, Watch
from muster.kube.wire.inventory import Card, wanted_sizes
from muster.kube.wire.nesting import at_any_depth
from muster.model.wire import Metadata, PartialObject, Wire, object_key

log = structlog.get_logger()

# The kubelet admits no other pod while it waits for an answer.
_ANSWER_SECONDS = 4
_RETRY_SECONDS = 0.1
_LIST_SECONDS = 10

_T = TypeVar("_T")


class _Pods(Wire, frozen=True):
    items: list[msgspec.Raw] | None = None


class NodeView:
    def __init__(self, name: str, client: Client, kubelet: Kubelet) -> None:
        self.cards: tuple[Card, ...] = ()
        self.node: Metadata | None = None
        self.changed = anyio.Event()
        self.deleted_pods = DeletedPods()
        self._client = client
        self._kubelet = kubelet
        self._pods: dict[str, NodePod] = {}
        self._strays: set[tuple[str, str]] = set()
        self._pods_path = f"/api/v1/pods?fieldSelector=spec.nodeName={name}"
        self.watches = (
            Watch(client, f"/api/v1/nodes?fieldSelector=metadata.name={name}", self._on_node),
            Watch(client, self._pods_path, self._on_pods),
        )

    def resources(self) -> set[str]:
        """What the scheduler has asked for, and what live pods use."""
        wanted = wanted_sizes(self.node) if self.node else ()
        live = (pod for pod in self._pods.values() if not pod.ended)
        return {size.resource_name for size in wanted}.union(*(each.resources for each in live))

    async def strays(self) -> set[tuple[str, str]]:
        """Each (card, pod) that no annotation accounts for. On an error, the last answer."""
        try:
            held = await self._kubelet.allocations()
            found = Allocator(self.cards, list(self._pods.values()), held).strays()
            if found - self._strays:
                # A pod that was only coming or going looks stray in one reading, but not in both.
                pods = await self._list_pods()
                found &= Allocator(self.cards, pods, await self._kubelet.allocations()).strays()
        except (KubeError, KubeletError) as error:
            log.debug("cannot compare pods with their devices", error=str(error))
            return self._strays
        for card, pod in found - self._strays:
            log.warning("a pod holds a card that Muster did not give it", pod=pod, card=card)
        self._strays = found
        return found

    async def decide(self, question: Callable[[Allocator], _T]) -> _T:
        """Answer from fresh readings, giving a passing conflict or outage a moment to clear."""
        with anyio.move_on_after(_ANSWER_SECONDS):
            while True:
                try:
                    pods = await self._list_pods()
                    return question(Allocator(self.cards, pods, await self._kubelet.allocations()))
                except (RefusalError, KubeError, KubeletError) as error:
                    log.debug("cannot answer the kubelet yet", error=str(error))
                await anyio.sleep(_RETRY_SECONDS)
        return question(await self._partial_allocator())

    async def _partial_allocator(self) -> Allocator:
        """A refusal fails a pod for good, so one of the kubelet and the API server will do."""
        try:
            held = await self._kubelet.allocations()
        except KubeletError:
            held = None
        try:
            pods = await self._list_pods()
        except KubeError as error:
            if held is None:
                raise RefusalError(f"cannot read this node's pods: {error}") from error
            # The watch may be behind, so only pods that the kubelet lists can be the requester.
            pods = [each for each in self._pods.values() if each.key in held]
        return Allocator(self.cards, pods, held or {})

    async def _list_pods(self) -> list[NodePod]:
        """A consistent read: the watch may not have delivered the pod that is being admitted."""
        body = await self._client.request("GET", self._pods_path, timeout_seconds=_LIST_SECONDS)
        pods = at_any_depth(msgspec.json.Decoder(_Pods).decode, body)
        return [at_any_depth(read_node_pod, raw) for raw in pods.items or ()]

    async def _on_node(self, changes: list[Change]) -> None:
        if isinstance(last := changes[-1], Updated):
            self.node = msgspec.json.decode(last.raw, type=PartialObject).metadata
        else:
            self.node = None
        self.changed.set()

    async def _on_pods(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change, Updated):
                pod = at_any_depth(read_node_pod, change.raw)
                self._pods[pod.key] = pod
            elif gone := self._pods.pop(object_key(change.namespace, change.name), None):
                strayed_to = {card for card, pod in self._strays if pod == gone.key}
                self.deleted_pods.add(gone, strayed_to or set(chosen_cards(gone, self.cards)))
        self.changed.set()
