"""`python -m tests.support.blocking GATE STUCK_SECONDS run ...` is Muster with a blocking plugin.

The plugin `blocking` holds the main loop on a pod called "slow" while the file GATE exists.
"""

import sys
import time
from pathlib import Path

import structlog

from muster.cli.main import main
from muster.framework import Plugin, register_plugin_builder
from muster.runtime import loops


class Blocking(Plugin):
    def on_plugin_init(self, framework):
        framework.add_pre_predicate_fn(self.block)

    def block(self, pod):
        if pod.name == "slow":
            structlog.get_logger().info("plugin is blocking")
            while GATE.exists():
                time.sleep(0.05)


if __name__ == "__main__":
    GATE, loops._STUCK_SECONDS = Path(sys.argv.pop(1)), float(sys.argv.pop(1))
    register_plugin_builder("blocking", Blocking)
    main()
