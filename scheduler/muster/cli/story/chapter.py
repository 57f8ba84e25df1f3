"""What a chapter of the story is made of, and the live cluster that it plays on."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import anyio
from msgspec import Struct
from rich.console import Console

from muster.cli.terminal import plain
from muster.kube.reading import Reader
from muster.model.errors import InputError
from muster.model.pods import Pod
from muster.sandbox.workspace import Program

Body: TypeAlias = dict[str, Any]

_PATIENCE_SECONDS = 60

console = Console(highlight=False)


class Stage(Struct, frozen=True):
    reader: Reader
    service: Program
    url: str  # The service's.
    create: Callable[[list[Body]], Awaitable[None]]

    async def until(self, check: Callable[[], Awaitable[bool]]) -> None:
        with anyio.move_on_after(_PATIENCE_SECONDS):
            while self.service.process.poll() is None:
                if await check():
                    return
                await anyio.sleep(0.1)
        last_words = self.service.log.splitlines()[-1:]
        raise InputError(f"the demo stalled; Muster's last words: {last_words}")

    async def pods_once(self, settled: Callable[[Pod], bool]) -> list[Pod]:
        """Wait until every pod has settled, and return them as they were then."""
        pods: list[Pod] = []

        async def check() -> bool:
            pods[:] = await self.reader.pods()
            return all(map(settled, pods))

        await self.until(check)
        return pods


class Chapter(Struct, frozen=True):
    """The simulator runs each chapter alone. On a live cluster, earlier chapters' objects stay."""

    premise: str
    objects: list[Body]  # In their order of arrival.
    narrate: Callable[[Stage], Awaitable[None]]  # Shows what becomes of them on a live cluster.
    later: list[Body] = []  # `narrate` creates these. In the simulator they come after a minute.


def pod_manifest(name: str, limits: Mapping[str, str], settings: Mapping[str, str]) -> Body:
    """`settings` are annotations, without their `muster.dev/`."""
    annotations = {f"muster.dev/{key}": value for key, value in settings.items()}
    container = {"name": "main", "image": "main", "resources": {"limits": dict(limits)}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"schedulerName": "muster", "containers": [container]},
    }


def has_started(pod: Pod) -> bool:
    return pod.phase != "Pending"


def say(text: str) -> None:
    console.print()
    console.print(plain(text), style="bold")
