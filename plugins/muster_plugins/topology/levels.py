"""The one owner of which domain a node is in, at one level of a topology."""

from muster.framework import Groups, Nodes
from muster.model.topologies import tier_of
from muster_plugins.topology.hyper_nodes import hyper_node_domains


def domains(nodes: Nodes, key: str) -> Groups:
    """Nodes by the name of their domain, which is None for those in no domain of this level.

    Each cycle that needs the key asks again, so the answer must come from a cache.
    """
    tier = tier_of(key)
    return nodes.label(key) if tier is None else hyper_node_domains(nodes, tier)
