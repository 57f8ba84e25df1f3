"""Whom to evict: the lowest priority; then the newest spot members, or the smallest gangs.

Of equal victims, the one with the shorter grace period goes, and then the younger.
"""

from muster.framework import Accounts, Framework, Plugin, Price, Victim
from muster.model.resources import PODS, total

# Each is small enough only to break the ties that the one before it leaves.
_FIRST_TIE, _SECOND_TIE = 1e-5, 1e-9


class Victims(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_victim_price_fn(_price)


def _price(victim: Victim, accounts: Accounts) -> Price:
    cost, capacity = total(charge.cost for charge in victim.charges), accounts.capacity
    shares = (amount / capacity[k] for k, amount in cost.items() if capacity.get(k) and k != PODS)
    size = max(shares, default=0.0) + 1e-9 * len(victim.charges)
    age = max(accounts.now - victim.started_at, 0)
    grace = max(charge.pod.grace_seconds for charge in victim.charges)
    slowness = grace / (grace + 600)
    if victim.spot:
        newest = max(charge.pod.created for charge in victim.charges)
        return Price((victim.priority,), 1 + _FIRST_TIE * (accounts.now - newest + slowness))
    return Price(
        (victim.priority,), size * (1 + _FIRST_TIE * slowness + _SECOND_TIE * age / (age + 3600))
    )
