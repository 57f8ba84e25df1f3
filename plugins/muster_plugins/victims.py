"""Whom to evict: the lowest priority; then the newest spot members, or the smallest gangs."""

from muster.framework import Accounts, Framework, Plugin, Price, Victim
from muster.model.resources import PODS, total

# Small enough only to break ties, in favour of evicting what has run the shortest.
_WEIGHT_OF_AGE = 1e-6


class Victims(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_victim_price_fn(_price)


def _price(victim: Victim, accounts: Accounts) -> Price:
    cost, capacity = total(charge.cost for charge in victim.charges), accounts.capacity
    shares = (amount / capacity[k] for k, amount in cost.items() if capacity.get(k) and k != PODS)
    size = max(shares, default=0.0) + 1e-9 * len(victim.charges)
    age = max(accounts.now - victim.started_at, 0)
    if victim.spot:
        newest = max(charge.pod.created for charge in victim.charges)
        return Price((victim.priority,), 1 + _WEIGHT_OF_AGE * (accounts.now - newest))
    return Price((victim.priority,), size * (1 + age / (age + 3600) * _WEIGHT_OF_AGE))
