"""Pods that are gone from the API server while their processes still run, as after a force delete.

The kubelet stops listing such a pod at once, and would give its devices to the next one. Only the
process table still shows it: every runtime names a container's cgroup after the container's id.
"""

from contextlib import suppress
from pathlib import Path

import anyio

from muster.agent.pods import NodePod

_PROCESSES = Path("/proc")


class DeletedPods:
    def __init__(self) -> None:
        self._cards: dict[NodePod, set[str]] = {}

    def add(self, pod: NodePod, cards: set[str]) -> None:
        if cards and not pod.ended:
            self._cards[pod] = cards

    async def remaining(self) -> set[tuple[str, str]]:
        """Each (card, pod) where the pod still has a process."""
        if pods := list(self._cards):
            cgroups = await anyio.to_thread.run_sync(_read_cgroups)
            for pod in pods:
                if not any(each in cgroups for each in pod.container_ids):
                    self._cards.pop(pod, None)
        return {(card, pod.key) for pod, cards in self._cards.items() for card in cards}


def _read_cgroups() -> str:
    texts = []
    for entry in _PROCESSES.iterdir():
        if entry.name.isdecimal():
            with suppress(OSError):  # The process has just exited.
                texts.append((entry / "cgroup").read_text(errors="replace"))
    return "".join(texts)
