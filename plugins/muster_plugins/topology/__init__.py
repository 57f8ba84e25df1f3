"""The `topology` plugin."""

from muster_plugins.topology.plugin import Topology

__all__ = ["Topology"]
