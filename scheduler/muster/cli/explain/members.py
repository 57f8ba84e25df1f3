"""Where each running member is, as far as the caller's rights show."""

from muster.cli.devices import read_devices
from muster.cli.explain.evictions import PodPlace
from muster.kube.reading import Reader
from muster.model.gpus import takes_cards
from muster.model.pods import Pod


class Member(PodPlace, frozen=True):
    gpus: dict[str, int]  # What it asks for. On an unsliced node no more than this is known.

    def __str__(self) -> str:
        asked = ", ".join(f"{count} {resource}" for resource, count in self.gpus.items())
        return super().__str__() + (f" ({asked})" if asked else "")


async def members_of(reader: Reader, pods: list[Pod]) -> list[Member]:
    amender = None
    if claiming := [pod for pod in pods if pod.shape.device_claims]:
        devices = await read_devices(reader, claiming[0].namespace)
        amender = devices.on([], []).catalog.amender
    return [
        Member(
            pod.name,
            pod.node,
            (*pod.cards, *(amender.views.devices_of(pod) if amender else ())),
            {name: count for name, count in pod.requests.items() if takes_cards(name)},
        )
        for pod in sorted(pods, key=lambda pod: (len(pod.name), pod.name))
    ]
