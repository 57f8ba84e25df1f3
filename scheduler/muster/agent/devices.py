"""The devices that stand for cards and slices, and what a container that holds some is given.

A whole card's id is its UUID, and a slice's is `<uuid>::<size>::<k>`. Every size lists as many
slices as would fill each card, so sizes overlap: the scheduler keeps a card from being overfull.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from muster.agent import cdi
from muster.agent.mps import Mps
from muster.agent.protocol import HEALTHY, UNHEALTHY, CdiDevice, Device, Grant, Mount, Variable
from muster.agent.strategy import DeviceListStrategy
from muster.kube.wire.inventory import Card
from muster.model.profiles import (
    MIB_PER_GB,
    REPLICA_SEPARATOR,
    extract_gpu_id,
    extract_profile_name,
)

# NVIDIA's runtime takes the names of the mounts in this folder for a list of cards.
_LISTING_FOLDER = "/var/run/nvidia-container-devices"
# A container holds only one of the agent's resources, so one key is enough.
_CDI_ANNOTATION = "cdi.k8s.io/muster_gpu"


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


def grant(
    resource: str,
    device_ids: Sequence[str],
    mps: Mps,
    strategy: DeviceListStrategy = DeviceListStrategy.ENVVAR,
) -> Grant:
    """Depends on the ids alone, since the kubelet replays a grant at each container restart."""
    uuids = cards_of(device_ids)
    cards = _device_list(uuids, strategy)
    profile = extract_profile_name(resource)
    if profile is None:
        return cards
    # A daemon sees only its own card, whose ordinal is therefore 0.
    limit = f"0={profile.memory_gb * len(device_ids) * MIB_PER_GB}M"
    cap, access = Variable("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", limit), mps.access(uuids[0])
    variables = (*cards.variables, cap, *access.variables)
    return replace(cards, variables=variables, mounts=cards.mounts + access.mounts)


def _device_list(uuids: list[str], strategy: DeviceListStrategy) -> Grant:
    names = [f"{cdi.KIND}={uuid}" for uuid in uuids]
    match strategy:
        case DeviceListStrategy.ENVVAR:
            return Grant((Variable(cdi.VISIBLE_DEVICES, ",".join(uuids)),))
        case DeviceListStrategy.VOLUME_MOUNTS:
            mounts = tuple(Mount(f"{_LISTING_FOLDER}/{uuid}", "/dev/null") for uuid in uuids)
            return Grant((Variable(cdi.VISIBLE_DEVICES, _LISTING_FOLDER),), mounts)
        case DeviceListStrategy.CDI_CRI:
            return Grant(cdi_devices=tuple(map(CdiDevice, names)))
        case DeviceListStrategy.CDI_ANNOTATIONS:
            return Grant(annotations=(Variable(_CDI_ANNOTATION, ",".join(names)),))


def _device(*parts: object, healthy: bool) -> Device:
    return Device(REPLICA_SEPARATOR.join(map(str, parts)), HEALTHY if healthy else UNHEALTHY)
