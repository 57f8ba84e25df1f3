"""One scenario of the demo, and the live cluster that scenarios run on."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import anyio
from msgspec import Struct
from rich.console import Console

from muster.cli.terminal import plain, print_table
from muster.kube.reading import Reader
from muster.model.causes import Reason
from muster.model.errors import InputError
from muster.model.pods import Pod
from muster.model.scheduler_names import MUSTER
from muster.sandbox.workspace import Program

Body: TypeAlias = dict[str, Any]

_TIMEOUT_SECONDS = 60

console = Console(highlight=False)


class DemoCluster(Struct, frozen=True):
    reader: Reader
    service: Program
    url: str  # The scheduler's --listen address.
    create: Callable[[list[Body]], Awaitable[None]]

    async def wait_until(self, check: Callable[[], Awaitable[bool]]) -> None:
        with anyio.move_on_after(_TIMEOUT_SECONDS):
            while self.service.process.poll() is None:
                if await check():
                    return
                await anyio.sleep(0.1)
        raise InputError(f"the demo stalled, and Muster's log ends with: {self.service.last_line}")

    async def wait_for_pods(self, settled: Callable[[Pod], bool]) -> list[Pod]:
        """Waits until `settled` holds for every pod, and returns the pods of that moment."""
        pods: list[Pod] = []

        async def check() -> bool:
            pods[:] = await self.reader.pods()
            return all(map(settled, pods))

        await self.wait_until(check)
        return pods


class Scenario(Struct, frozen=True):
    """The simulator runs each scenario alone. A live cluster keeps earlier scenarios' objects."""

    description: str
    objects: list[Body]  # In their order of arrival.
    show: Callable[[DemoCluster], Awaitable[None]]  # Prints the outcome on a live cluster.
    later: list[Body] = []  # Created by `show`, or after a minute in the simulator.


def pod_manifest(name: str, limits: Mapping[str, str], settings: Mapping[str, str]) -> Body:
    """`settings` are annotations, without their `muster.dev/`."""
    annotations = {f"muster.dev/{key}": value for key, value in settings.items()}
    container = {"name": "main", "image": "main", "resources": {"limits": dict(limits)}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"schedulerName": MUSTER, "containers": [container]},
    }


def has_started(pod: Pod) -> bool:
    return pod.phase != "Pending"


def is_unschedulable(pod: Pod) -> bool:
    return pod.unscheduled is not None and pod.unscheduled[0] == Reason.UNSCHEDULABLE


def print_pods(pods: list[Pod]) -> None:
    waits = {pod.gang_key: pod.unscheduled for pod in pods if pod.unscheduled}
    rows = [(pod.name, pod.phase, pod.node or "-") for pod in pods]
    print_table(("POD", "PHASE", "NODE"), rows)
    for gang, (reason, message, _) in waits.items():
        console.print(plain(f"The pods of {gang.name} say why they wait. {reason}: {message}"))


def say(text: str) -> None:
    console.print()
    console.print(plain(text), style="bold")
