"""`python -m tests.support.reloading run ...` is Muster with plugins that show what reloads do.

`widgets` needs a kind of its own. It refuses each pod until a Widget has that pod's name.
`census` refuses a pod called "census" with a count of what is alive in the process.
"""

import asyncio
import gc
import json

from muster.cli.main import main
from muster.framework import Framework, Plugin, WatchedKind, register_plugin_builder
from muster.kube.watch import Watch
from muster.model.catalog import Entry
from muster.model.causes import Cause, Reason
from muster.state.wiring import Caches


class Widget(Entry, frozen=True):
    pass


def decode(raw):
    return Widget(json.loads(raw)["metadata"]["name"])


class Widgets(Plugin):
    def on_plugin_init(self, framework):
        def check(pod):
            known = pod.name in framework.snapshot.catalog.of(Widget)
            return None if known else Cause(Reason.REFUSED, "It has no Widget.")

        framework.add_kind(WatchedKind("example.com/v1", "Widget", "widgets", Widget, decode))
        framework.add_pre_predicate_fn(check)


class Census(Plugin):
    def __init__(self, arguments):
        self.number = arguments["number"]

    def on_plugin_init(self, framework):
        framework.add_pre_predicate_fn(self.count)

    def count(self, pod):
        if pod.name != "census":
            return None
        gc.unfreeze()
        gc.collect()
        types = Framework, Caches, Watch, asyncio.Task
        alive = [type(each) for each in gc.get_objects() if type(each) in types]
        counts = {each.__name__: alive.count(each) for each in types}
        return Cause(Reason.REFUSED, f"census {self.number}: {json.dumps(counts)}")


if __name__ == "__main__":
    register_plugin_builder("widgets", Widgets)
    register_plugin_builder("census", Census)
    main()
