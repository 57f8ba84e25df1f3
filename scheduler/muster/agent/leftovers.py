"""Pods that are gone from the API server while their processes still run, as after a force delete.

The kubelet stops listing such a pod at once, and would give its devices to the next one. Only the
process table still shows it: every runtime names a container's cgroup after the container's id.
"""

from contextlib import suppress
from pathlib import Path

import anyio

from muster.agent.tenants import Tenant

_PROCESSES = Path("/proc")


class Leftovers:
    def __init__(self) -> None:
        self._cards: dict[Tenant, set[str]] = {}

    def add(self, tenant: Tenant, cards: set[str]) -> None:
        if cards and not tenant.ended:
            self._cards[tenant] = cards

    async def remaining(self) -> set[tuple[str, str]]:
        """Each (card, pod) where the pod still has a process."""
        if suspects := list(self._cards):
            cgroups = await anyio.to_thread.run_sync(_read_cgroups)
            for tenant in suspects:
                if not any(each in cgroups for each in tenant.container_ids):
                    self._cards.pop(tenant, None)
        return {(card, tenant.key) for tenant, cards in self._cards.items() for card in cards}


def _read_cgroups() -> str:
    texts = []
    for entry in _PROCESSES.iterdir():
        if entry.name.isdecimal():
            with suppress(OSError):  # It has just exited.
                texts.append((entry / "cgroup").read_text(errors="replace"))
    return "".join(texts)
