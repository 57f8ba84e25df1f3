"""Which node and which card a pod prefers, among those that it fits."""

from muster_plugins.packing.plugin import Packing

__all__ = ["Packing"]
