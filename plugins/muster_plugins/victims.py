"""Whom to evict: the lowest priority; then the newest spot members, or the smallest gangs.

Of equal victims, the one with the shorter grace period goes, and then the younger.
"""

import math

from muster.framework import Accounts, Framework, Plugin, Price, Victim
from muster.model.resources import PODS, total

# Each is small enough only to break the ties that the one before it leaves.
_FIRST_TIE, _SECOND_TIE = 1e-5, 1e-9
# Ages are taken at the end of a period of this length, so that prices can be kept during it.
_PERIOD_SECONDS = 300


class Victims(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_victim_price_fn(_price, epoch=_epoch)


def _epoch(accounts: Accounts) -> tuple[object, ...]:
    return _end_of_period(accounts), *accounts.capacity.items()


def _end_of_period(accounts: Accounts) -> int:
    return math.ceil(accounts.now / _PERIOD_SECONDS) * _PERIOD_SECONDS


def _price(victim: Victim, accounts: Accounts) -> Price:
    cost, capacity = total(charge.cost for charge in victim.charges), accounts.capacity
    shares = (amount / capacity[k] for k, amount in cost.items() if capacity.get(k) and k != PODS)
    size = max(shares, default=0.0) + 1e-9 * len(victim.charges)
    now = _end_of_period(accounts)
    age = max(now - victim.started_at, 0)
    grace = max(charge.pod.grace_seconds for charge in victim.charges)
    slowness = grace / (grace + 600)
    if victim.spot:
        newest = max(charge.pod.created for charge in victim.charges)
        return Price((victim.priority,), 1 + _FIRST_TIE * (max(now - newest, 0) + slowness))
    return Price(
        (victim.priority,), size * (1 + _FIRST_TIE * slowness + _SECOND_TIE * age / (age + 3600))
    )
