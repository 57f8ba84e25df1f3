"""The devices that stand for cards and slices, and what a container that holds some is given.

A whole card's id is its UUID, and a slice's is `<uuid>::<size>::<k>`. Every size lists as many
slices as would fill each card, so sizes overlap: the scheduler keeps a card from being overfull.
"""

from collections.abc import Iterable, Sequence

from muster.agent.mps import Mps
from muster.agent.protocol import HEALTHY, UNHEALTHY, Device, Grant, Variable
from muster.kube.wire.inventory import Card
from muster.model.profiles import (
    MIB_PER_GB,
    REPLICA_SEPARATOR,
    extract_gpu_id,
    extract_profile_name,
)


def devices_of(resource: str, cards: Iterable[Card]) -> tuple[Device, ...]:
    profile = extract_profile_name(resource)
    if profile is None:
        return tuple(_device(card.uuid, healthy=card.healthy) for card in cards)
    return tuple(
        _device(card.uuid, profile, k, healthy=card.healthy and card.mps)
        for card in cards
        for k in range(min(card.most_clients, card.memory_gb // profile.memory_gb))
    )


def cards_of(device_ids: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(extract_gpu_id, device_ids)))


def grant(resource: str, device_ids: Sequence[str], mps: Mps) -> Grant:
    """Depends on the ids alone, since the kubelet replays a grant at each container restart."""
    uuids = cards_of(device_ids)
    visible = Variable("NVIDIA_VISIBLE_DEVICES", ",".join(uuids))
    profile = extract_profile_name(resource)
    if profile is None:
        return Grant((visible,))
    # A daemon sees only its own card, whose ordinal is therefore 0.
    cap = f"0={profile.memory_gb * len(device_ids) * MIB_PER_GB}M"
    access = mps.access(uuids[0])
    variables = (visible, Variable("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", cap), *access.variables)
    return Grant(variables, access.mounts)


def _device(*parts: object, healthy: bool) -> Device:
    return Device(REPLICA_SEPARATOR.join(map(str, parts)), HEALTHY if healthy else UNHEALTHY)
