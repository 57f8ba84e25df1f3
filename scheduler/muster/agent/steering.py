"""Which pod the kubelet is asking about, and which devices it may have. There is no I/O here.

No call to a device plugin names a pod. But the kubelet admits one pod at a time, and lists it among
its pods before it asks, so the caller is a listed pod that still lacks a device. If that leaves
several, they must agree on their cards, as the scheduler sees to for its own pods.
"""

from collections.abc import Iterable, Iterator, Sequence

from muster.agent.devices import cards_of
from muster.agent.protocol import Choice
from muster.agent.tenants import Holding, Holdings, Tenant
from muster.kube.wire.inventory import Card
from muster.model.profiles import extract_gpu_id, extract_profile_name
from muster.model.resources import GPU as WHOLE_CARD


class RefusalError(Exception):
    """A container cannot have its devices, as things stand. The text ends up on its pod."""


class Occupancy:
    """The node's cards and pods at one moment."""

    def __init__(self, cards: Sequence[Card], tenants: Sequence[Tenant], held: Holdings) -> None:
        ended = {tenant.key for tenant in tenants if tenant.ended}
        self._cards = {card.uuid: card for card in cards}
        self._tenants = {tenant.key: tenant for tenant in tenants if not tenant.ended}
        self._held = {key: holdings for key, holdings in held.items() if key not in ended}

    def strays(self) -> set[tuple[str, str]]:
        """Each (card, pod) where the pod holds a card that no live pod's annotation gives it."""
        return {
            (holding.card, key)
            for key, holdings in self._held.items()
            for holding in holdings
            if key not in self._tenants or holding.card not in self._chosen(self._tenants[key])
        }

    def prefer(self, resource: str, choice: Choice) -> tuple[str, ...]:
        """The ids to take: for slices, all on one card."""
        caller = self._caller(resource)
        offered = list(dict.fromkeys((*choice.required, *sorted(choice.available))))
        per_card = [
            [device_id for device_id in offered if extract_gpu_id(device_id) == uuid]
            for uuid in self._permitted(caller, resource, choice.size)
        ]
        options = [[each for ids in per_card for each in ids]]
        for ids in options if resource == WHOLE_CARD else per_card:
            if len(ids) >= choice.size and set(choice.required) <= set(ids):
                return tuple(sorted(ids, key=lambda id: id not in choice.required)[: choice.size])
        raise RefusalError(self._no_room(caller, resource))

    def check(self, resource: str, device_ids: Sequence[str]) -> None:
        """A preference is only a hint, so the kubelet may have picked other ids."""
        caller, uuids = self._caller(resource), cards_of(device_ids)
        if resource != WHOLE_CARD and len(uuids) != 1:
            raise RefusalError(f"the kubelet spread the slices of {caller.key} over several cards")
        permitted = self._permitted(caller, resource, len(device_ids))
        if wrong := [uuid for uuid in uuids if uuid not in permitted]:
            raise RefusalError(f"pod {caller.key} may not use the card {wrong[0]}")

    def _caller(self, resource: str) -> Tenant:
        lacking = [tenant for tenant in self._tenants.values() if self._lacks(tenant, resource)]
        listed = [tenant for tenant in lacking if tenant.key in self._held]
        # A started pod is admitted again if the kubelet has lost its record of devices.
        callers = _unstarted(listed) or listed or _unstarted(lacking)
        if not callers:
            raise RefusalError(f"no pod on this node is waiting for {resource}")
        if len({frozenset(self._chosen(tenant)) for tenant in callers}) > 1:
            names = ", ".join(sorted(tenant.key for tenant in callers))
            raise RefusalError(f"pods for different cards are waiting for {resource}: {names}")
        if resource != WHOLE_CARD and not callers[0].cards:
            raise RefusalError(f"pod {callers[0].key} asks for a slice, but Muster did not bind it")
        return callers[0]

    def _lacks(self, tenant: Tenant, resource: str) -> bool:
        needs = {container for container, name in tenant.app_needs if name == resource}
        if not needs:  # The kubelet does not show what init containers hold.
            return resource in tenant.resources and not tenant.started
        held = self._held.get(tenant.key, ())
        return not needs <= {each.container for each in held if each.resource == resource}

    def _permitted(self, caller: Tenant, resource: str, count: int) -> list[str]:
        """The cards that a container of this pod may use, best first."""
        held = [holding.card for holding in self._held.get(caller.key, ())]
        if held and resource != WHOLE_CARD:
            wanted = held  # A pod's slices stay together.
        else:
            wanted = [*held, *self._chosen(caller)]
            # A pod that the scheduler had not seen may have taken its choice. Better another
            # card than a failed pod: it then counts as a stray, so the scheduler learns of it.
            if self.strays() or any(map(_is_foreign, self._tenants.values())):
                wanted += self._spare(caller)
        return [uuid for uuid in dict.fromkeys(wanted) if self._fits(caller, uuid, resource, count)]

    def _spare(self, caller: Tenant) -> list[str]:
        """Idle cards, from the end that the scheduler reaches last."""
        others = (tenant for tenant in self._tenants.values() if tenant is not caller)
        promised = {uuid for tenant in others for uuid in self._chosen(tenant)}
        cards = sorted(self._cards.values(), key=lambda card: (card.memory_gb, card.index))
        return [
            card.uuid
            for card in reversed(cards)
            if card.uuid not in promised and not any(self._neighbours(caller, card.uuid))
        ]

    def _fits(self, caller: Tenant, uuid: str, resource: str, count: int) -> bool:
        card, profile = self._cards.get(uuid), extract_profile_name(resource)
        neighbours = list(self._neighbours(caller, uuid))
        if card is None or profile is None:
            return card is not None and not neighbours
        sizes = (extract_profile_name(holding.resource) for holding in neighbours)
        used_gb = sum(size.memory_gb if size else card.memory_gb for size in sizes)
        return used_gb + count * profile.memory_gb <= card.memory_gb

    def _neighbours(self, caller: Tenant, uuid: str) -> Iterator[Holding]:
        for key, holdings in self._held.items():
            if key != caller.key:
                yield from (holding for holding in holdings if holding.card == uuid)

    def _chosen(self, tenant: Tenant) -> list[str]:
        return chosen_cards(tenant, self._cards.values())

    def _no_room(self, caller: Tenant, resource: str) -> str:
        if caller.cards:
            return f"pod {caller.key} finds no free {resource} on {', '.join(caller.cards)}"
        return f"too few cards are idle for pod {caller.key}: the others hold slices or are taken"


def chosen_cards(tenant: Tenant, cards: Iterable[Card]) -> list[str]:
    """Their UUIDs. A pod that was planned from the node's labels names its cards by index."""
    by_index = {str(card.index): card.uuid for card in cards}
    return [by_index.get(name, name) for name in tenant.cards]


def _is_foreign(tenant: Tenant) -> bool:
    return WHOLE_CARD in tenant.resources and not tenant.cards


def _unstarted(tenants: Iterable[Tenant]) -> list[Tenant]:
    return [tenant for tenant in tenants if not tenant.started]
