"""Keeps gangs and sub-groups in one domain, or where that is only preferred, in few."""

from muster.framework import Change, Framework, Plugin
from muster_plugins.topology.levels import domains


class Topology(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_domain_fn(domains)
        nodes = Change.NODE_ADDED | Change.NODE_REMOVED | Change.NODE_LABELS
        framework.wake_on(nodes | Change.POD_RELEASED)
