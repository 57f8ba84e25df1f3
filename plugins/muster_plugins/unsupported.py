"""A pod is never bound while a constraint of its is ignored."""

import math

from muster.framework import Cause, Change, Framework, Plugin, Pod, Reason
from muster.model.constraints import GpuShare
from muster.model.nodes import Node
from muster.model.profiles import MIB_PER_GB, ProfileName

_USUAL_CARD_GB = 80  # For the example, where no node says how large its cards are.
_MOST_EXAMPLES = 3


class Unsupported(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        self._framework = framework
        framework.add_pre_predicate_fn(self._refusal)
        framework.wake_on(Change.NONE)

    def _refusal(self, pod: Pod) -> Cause | None:
        if share := pod.shape.gpu_share:
            what = f"Muster does not support the annotation {share.annotation}, used by pod {pod}."
            return Cause(Reason.UNSUPPORTED, f"{what} Request {self._slices_for(share)} instead.")
        features = " and ".join(pod.shape.unsupported)
        if pod.shape.device_claims and pod.shape.devices is None:
            features = "dynamic resource allocation (spec.resourceClaims) without a plugin for it"
        if not features:
            return None
        return Cause(Reason.UNSUPPORTED, f"Muster does not support {features}, used by pod {pod}.")

    def _slices_for(self, share: GpuShare) -> str:
        if share.mib:
            return f"the slice {ProfileName(math.ceil(share.mib / MIB_PER_GB)).resource_name}"
        if not share.fraction:
            return "a slice, nvidia.com/gpu-<N>gb,"
        kinds = self._framework.snapshot.nodes.group(_card_sizes).values()
        sizes = {gb for _, each in kinds for gb in each}
        sliced = {gb for is_sliced, each in kinds if is_sliced for gb in each}
        examples = (
            f"{ProfileName(max(int(gb * share.fraction), 1)).resource_name} (of a {gb} GB card)"
            for gb in sorted(sliced or sizes or {_USUAL_CARD_GB})[-_MOST_EXAMPLES:]
        )
        return f"the slice {' or '.join(examples)}"


def _card_sizes(node: Node) -> tuple[bool, tuple[int, ...]]:
    return node.cards is not None, node.card_sizes
