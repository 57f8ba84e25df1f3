"""A pod is never bound while a constraint of its is ignored."""

from muster.framework import Cause, Change, Framework, Plugin, Pod, Reason


class Unsupported(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_pre_predicate_fn(_refusal)
        framework.wake_on(Change.NONE)


def _refusal(pod: Pod) -> Cause | None:
    if not pod.shape.unsupported:
        return None
    features = " and ".join(pod.shape.unsupported)
    return Cause(Reason.UNSUPPORTED, f"Muster does not support {features}, used by pod {pod}.")
