"""Whose turn it is: weighted dominant-resource fairness over present and decayed past use.

Between queues only their shares count. Within one, priority comes first, and then the shares of
its namespaces.
"""

from muster.framework import Accounts, Framework, Plugin, Tenant


class FairShare(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_tenant_order_fn(_order, by_level=True)


def _order(tenant: Tenant, priority: int, accounts: Accounts) -> tuple[float, ...]:
    tree = accounts.tree
    shares = [
        accounts.dominant_share(tree.subtree(queue.key)) / queue.weight
        for queue in reversed(tree.path(tenant.queue))
    ]
    # A queue's own pods compete with its children as one more child would.
    own = accounts.dominant_share([tenant.queue])
    shares += [own] * (tree.depth - len(shares))
    return *shares, -priority, accounts.dominant_share([tenant.queue], tenant.namespace)
