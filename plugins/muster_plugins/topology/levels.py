"""The one owner of which domain a node is in, at one level of a topology."""

from muster.framework import Groups, Nodes


def domains(nodes: Nodes, key: str) -> Groups:
    """Nodes by the name of their domain, which is None for those in no domain of this level.

    Each cycle that needs the key asks again, so the answer must come from a cache.
    """
    return nodes.label(key)
