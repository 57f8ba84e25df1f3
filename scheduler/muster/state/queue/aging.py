"""Decides when a longer wait outranks fair share, so that large gangs do not starve each other.

The rule compares two gangs and is not transitive. So it only picks whose turn it is, and shields a
reservation. It lets no gang take one, or gangs could take it from each other for ever.
"""

from muster.framework import Accounts, Tenant
from muster.framework.holds import Rank
from muster.model.queues import GPU_PARTS
from muster.model.resources import GPU
from muster.state.queue.order import Workload

# Smaller gangs find room soon, so making them wait would cost them much and gain little.
_LARGE_PART_OF_CLUSTER = 0.01
# These two bound what a team gains by submitting a backlog early: by how much, and for how long.
_MOST_TIMES_THE_SHARE = 4
_LONGEST_WAIT_SECONDS = 12 * 3600


class Aging:
    def __init__(self, accounts: Accounts, seconds: float) -> None:
        self._accounts = accounts
        self._seconds = seconds

    def can_delay(self, workload: Workload) -> bool:
        least = self._accounts.capacity.get(GPU, 0) * _LARGE_PART_OF_CLUSTER
        return workload.unit.resources.get(GPU, 0) > max(least, GPU_PARTS)

    def goes_before(self, tenant: Tenant, rank: Rank, younger: Workload) -> bool:
        """Whether a tenant's gang of this rank goes first, though fair share favours the other."""
        if not (self.can_delay(younger) and self.is_far_older(rank, younger.rank)):
            return False
        own, other = self._share(tenant, younger.tenant), self._share(younger.tenant, tenant)
        return own <= _MOST_TIMES_THE_SHARE * other

    def is_far_older(self, rank: Rank, other: Rank) -> bool:
        return self._wait(rank) - self._wait(other) > self._seconds

    def _wait(self, rank: Rank) -> float:
        return min(max(self._accounts.now - rank.created, 0), _LONGEST_WAIT_SECONDS)

    def _share(self, tenant: Tenant, rival: Tenant) -> float:
        """A tenant's share for its weight, at the level where it competes with its rival."""
        accounts = self._accounts
        if tenant.queue == rival.queue:
            return accounts.dominant_share([tenant.queue], tenant.namespace)
        level = accounts.levels.parting(tenant.queue, rival.queue).taker
        return accounts.dominant_share(level.queues) / level.weight
