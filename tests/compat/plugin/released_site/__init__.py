"""A user's package, written against the first release's plugins.md and admission.md.

Users have such packages installed, so never edit this one to make a test pass. Each function acts
only on pods that carry its label. An assertion that fails shows as that pod's SchedulerError.
"""

from muster.framework import (
    Arguments,
    Plugin,
    PluginBuilder,
    get_plugin_builder,
    register_action,
    register_plugin_builder,
)
from released_site.actions import WrappedPreempt


def _wrapped_packing(arguments: Arguments) -> Plugin:
    builder: PluginBuilder = get_plugin_builder("packing")
    return builder(arguments)


register_plugin_builder("wrappedpacking", _wrapped_packing)
register_action("wrappedpreempt", WrappedPreempt)
