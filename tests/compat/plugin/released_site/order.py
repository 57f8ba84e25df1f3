"""The order of gangs, of tenants and of victims."""

from muster.framework import (
    Accounts,
    Ceiling,
    Framework,
    Plugin,
    Price,
    QueuedGang,
    Tenant,
    Victim,
)

GPU = "nvidia.com/gpu"
MILLION = 1_000_000


class Order(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_gang_order_fn(_urgent_first)
        framework.add_tenant_order_fn(_favoured_first)
        framework.add_victim_price_fn(_precious_last)


def _urgent_first(gang: QueuedGang) -> tuple[float, ...]:
    assert gang.key
    assert gang.priority >= 0
    assert gang.created >= 0
    return (0 if "urgent" in gang.labels else 1,)


def _favoured_first(tenant: Tenant, priority: int, accounts: Accounts) -> tuple[float, ...]:
    assert priority >= 0
    assert accounts.tree is not None
    assert accounts.now >= 0
    assert accounts.capacity.get(GPU, 0) % MILLION == 0
    assert 0 <= accounts.dominant_share([tenant.queue], tenant.namespace) <= 1
    for ceiling in accounts.ceilings(tenant.queue):
        assert isinstance(ceiling, Ceiling)
        assert ceiling.bound % MILLION == 0
        assert ceiling.used == accounts.used(ceiling.queue).get(ceiling.resource, 0)
    return (0 if tenant.queue == "favoured" else 1,)


def _precious_last(victim: Victim, accounts: Accounts) -> Price:
    assert victim.started_at <= accounts.now
    assert len(victim.charges) == 1 or not victim.spot
    for charge in victim.charges:
        assert charge.node
        assert (charge.pod.gang_key, charge.pod.queue) == (victim.gang, victim.queue)
        assert charge.pod.priority == victim.priority
        assert charge.cost.get(GPU, 0) >= MILLION * charge.pod.requests.get(GPU, 0)
    precious = any("precious" in charge.pod.labels for charge in victim.charges)
    price = Price(tier=(int(precious),), amount=0.0)
    return Price(price.tier, price.amount)
