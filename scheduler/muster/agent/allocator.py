"""Which pod the kubelet is asking about, and which devices it may have. There is no I/O here.

No call to a device plugin names a pod. But the kubelet admits one pod at a time, and lists it among
its pods before it asks, so the requester is a listed pod that still lacks a device. If that leaves
several, they must agree on their cards, as the scheduler sees to for its own pods.
"""

from collections.abc import Iterable, Iterator, Sequence

from muster.agent.devices import cards_of
from muster.agent.pods import Allocation, Allocations, NodePod
from muster.agent.protocol import Choice
from muster.kube.wire.inventory import Card
from muster.model.profiles import extract_gpu_id, extract_profile_name
from muster.model.resources import GPU as WHOLE_CARD


class RefusalError(Exception):
    """A container cannot have its devices, as things stand. The text ends up on its pod."""


class Allocator:
    """Answers the kubelet from the node's cards, pods and allocations at one moment."""

    def __init__(self, cards: Sequence[Card], pods: Sequence[NodePod], held: Allocations) -> None:
        ended = {pod.key for pod in pods if pod.ended}
        self._cards = {card.uuid: card for card in cards}
        self._pods = {pod.key: pod for pod in pods if not pod.ended}
        self._held = {key: allocations for key, allocations in held.items() if key not in ended}

    def strays(self) -> set[tuple[str, str]]:
        """Each (card, pod) where the pod holds a card that no live pod's annotation gives it."""
        return {
            (allocation.card, key)
            for key, allocations in self._held.items()
            for allocation in allocations
            if key not in self._pods or allocation.card not in self._chosen(self._pods[key])
        }

    def prefer(self, resource: str, choice: Choice) -> tuple[str, ...]:
        """The ids to take: for slices, all on one card."""
        requester = self._requester(resource)
        offered = list(dict.fromkeys((*choice.required, *sorted(choice.available))))
        per_card = [
            [device_id for device_id in offered if extract_gpu_id(device_id) == uuid]
            for uuid in self._permitted(requester, resource, choice.size)
        ]
        options = [[each for ids in per_card for each in ids]]
        for ids in options if resource == WHOLE_CARD else per_card:
            if len(ids) >= choice.size and set(choice.required) <= set(ids):
                return tuple(sorted(ids, key=lambda id: id not in choice.required)[: choice.size])
        raise RefusalError(self._no_room(requester, resource))

    def check(self, resource: str, device_ids: Sequence[str]) -> None:
        """A preference is only a hint, so the kubelet may have picked other ids."""
        requester, uuids = self._requester(resource), cards_of(device_ids)
        if resource != WHOLE_CARD and len(uuids) != 1:
            raise RefusalError(
                f"the kubelet spread the slices of {requester.key} over several cards"
            )
        permitted = self._permitted(requester, resource, len(device_ids))
        if wrong := [uuid for uuid in uuids if uuid not in permitted]:
            raise RefusalError(f"pod {requester.key} may not use the card {wrong[0]}")

    def _requester(self, resource: str) -> NodePod:
        lacking = [pod for pod in self._pods.values() if self._lacks(pod, resource)]
        listed = [pod for pod in lacking if pod.key in self._held]
        # A started pod is admitted again if the kubelet has lost its record of devices.
        requesters = _unstarted(listed) or listed or _unstarted(lacking)
        if not requesters:
            raise RefusalError(f"no pod on this node is waiting for {resource}")
        if len({frozenset(self._chosen(pod)) for pod in requesters}) > 1:
            names = ", ".join(sorted(pod.key for pod in requesters))
            raise RefusalError(f"pods for different cards are waiting for {resource}: {names}")
        if resource != WHOLE_CARD and not requesters[0].cards:
            raise RefusalError(
                f"pod {requesters[0].key} asks for a slice, but Muster did not bind it"
            )
        return requesters[0]

    def _lacks(self, pod: NodePod, resource: str) -> bool:
        needs = {container for container, name in pod.app_needs if name == resource}
        if not needs:  # The kubelet does not show what init containers hold.
            return resource in pod.resources and not pod.started
        held = self._held.get(pod.key, ())
        return not needs <= {each.container for each in held if each.resource == resource}

    def _permitted(self, requester: NodePod, resource: str, count: int) -> list[str]:
        """The cards that a container of this pod may use, best first."""
        held = [allocation.card for allocation in self._held.get(requester.key, ())]
        if held and resource != WHOLE_CARD:
            wanted = held  # A pod's slices stay together.
        else:
            wanted = [*held, *self._chosen(requester)]
            # A pod that the scheduler had not seen may have taken the chosen card. Another card
            # is better than a failure, and the scheduler learns of the move as a stray.
            if self.strays() or any(map(_is_foreign, self._pods.values())):
                wanted += self._fallback_cards(requester)
        return [
            uuid for uuid in dict.fromkeys(wanted) if self._fits(requester, uuid, resource, count)
        ]

    def _fallback_cards(self, requester: NodePod) -> list[str]:
        """Idle cards, from the end that the scheduler reaches last."""
        others = (pod for pod in self._pods.values() if pod is not requester)
        assigned = {uuid for pod in others for uuid in self._chosen(pod)}
        cards = sorted(self._cards.values(), key=lambda card: (card.memory_gb, card.index))
        return [
            card.uuid
            for card in reversed(cards)
            if card.uuid not in assigned and not any(self._neighbours(requester, card.uuid))
        ]

    def _fits(self, requester: NodePod, uuid: str, resource: str, count: int) -> bool:
        card, profile = self._cards.get(uuid), extract_profile_name(resource)
        neighbours = list(self._neighbours(requester, uuid))
        if card is None or profile is None:
            return card is not None and not neighbours
        sizes = (extract_profile_name(allocation.resource) for allocation in neighbours)
        used_gb = sum(size.memory_gb if size else card.memory_gb for size in sizes)
        # The kubelet does not show an init container's card, so all sizes must pick alike.
        largest = max(filter(None, map(extract_profile_name, requester.resources)), default=profile)
        return used_gb + max(count * profile.memory_gb, largest.memory_gb) <= card.memory_gb

    def _neighbours(self, requester: NodePod, uuid: str) -> Iterator[Allocation]:
        for key, allocations in self._held.items():
            if key != requester.key:
                yield from (allocation for allocation in allocations if allocation.card == uuid)

    def _chosen(self, pod: NodePod) -> list[str]:
        return chosen_cards(pod, self._cards.values())

    def _no_room(self, requester: NodePod, resource: str) -> str:
        if requester.cards:
            return f"pod {requester.key} finds no free {resource} on {', '.join(requester.cards)}"
        return (
            f"too few cards are idle for pod {requester.key}: the others hold slices or are taken"
        )


def chosen_cards(pod: NodePod, cards: Iterable[Card]) -> list[str]:
    """The UUIDs of a pod's cards. A pod planned from the node's labels names them by index."""
    by_index = {str(card.index): card.uuid for card in cards}
    return [by_index.get(name, name) for name in pod.cards]


def _is_foreign(pod: NodePod) -> bool:
    return WHOLE_CARD in pod.resources and not pod.cards


def _unstarted(pods: Iterable[NodePod]) -> list[NodePod]:
    return [pod for pod in pods if not pod.started]
