"""A plugin that a test installs for the service alone, so that the command line lacks it."""

from muster.framework import Depends, Plugin, Scope


class Site(Plugin):
    def on_plugin_init(self, framework):
        framework.add_gang_order_fn(lambda gang: (0 if "urgent" in gang.labels else 1,))
        framework.add_predicate_fn(self.refuse, lambda _: Depends(Scope.NODE))

    def refuse(self, _, row):
        return "node(s) were closed" if "closed" in row.node.labels else None
