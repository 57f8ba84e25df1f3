"""`python -m tests.chaos.bugs NAME run ...` is Muster with a bug planted in it."""

import math
import sys

import anyio
from msgspec import structs

from muster.cli.main import main
from muster.kube.lease import Lease
from muster.state.binding.late_binds import LateBinds
from muster.state.binding.repair import Repairs
from muster.state.cache.amendments import Amendments
from muster.state.cache.nodes import NodeCache
from muster.state.queue.scheduling_queue import SchedulingQueue
from muster.state.quota.ledger import QuotaLedger


def overrates_nodes():
    put_node = NodeCache.put_node

    def double(self, node):
        doubled = {resource: 2 * amount for resource, amount in node.allocatable.items()}
        return put_node(self, structs.replace(node, allocatable=doubled))

    NodeCache.put_node = double


def leaks_quota():
    remove = QuotaLedger.uncharge

    def leak(self, pod):
        remove(self, pod)
        used = self._accounts[pod.queue][None].used
        used["memory"] = used.get("memory", 0) + 1

    QuotaLedger.uncharge = leak


def never_frees_devices():
    Amendments.release = lambda self, gang, cause: ()


def never_repairs():
    LateBinds.check = lambda self, now: None


def never_steps_down():
    Lease.held = property(lambda self: self._held_until > 0 or hasattr(self, "led"))

    async def keep(self):
        self.led = True
        while True:
            await anyio.sleep(2)
            await self._try_claim()

    Lease.keep = keep


def releases_damaged_gangs():
    Repairs._deletion_time = lambda self, gang, status: (
        getattr(gang.phase, "since", None) or math.inf
    )


def never_wakes():
    SchedulingQueue.wake = lambda self, changes: None
    SchedulingQueue.retry_longest_parked = lambda self, now: None


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    main()
