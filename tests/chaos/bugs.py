"""`python -m tests.chaos.bugs NAME run ...` is Muster with a bug planted in it."""

import sys

import anyio
from msgspec import structs

from muster.cli.main import main
from muster.framework import Accounts
from muster.kube.lease import Lease
from muster.state import health, late_binds
from muster.state.ledger import Ledger
from muster.state.queue import PriorityQueue


def overrates_nodes():
    put_node = Ledger.put_node

    def double(self, node):
        doubled = {resource: 2 * amount for resource, amount in node.allocatable.items()}
        return put_node(self, structs.replace(node, allocatable=doubled))

    Ledger.put_node = double


def leaks_quota():
    remove = Accounts.remove

    def leak(self, pod):
        remove(self, pod)
        used = self._accounts[pod.queue][None].used
        used["memory"] = used.get("memory", 0) + 1

    Accounts.remove = leak


def never_repairs():
    late_binds.judge = lambda books, now: books.late.clear()


def never_steps_down():
    Lease.held = property(lambda self: self._held_until > 0 or hasattr(self, "led"))

    async def keep(self):
        self.led = True
        while True:
            await anyio.sleep(2)
            await self._try_claim()

    Lease.keep = keep


def releases_damaged_gangs():
    health.release_time = lambda gang, standing: gang.conduct.below_quorum_since


def never_wakes():
    PriorityQueue.wake = lambda self, changes: None


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    main()
