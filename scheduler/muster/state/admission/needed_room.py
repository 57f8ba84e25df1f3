"""What a gang that has given way cannot do without, judged by resources and by the nodes alone."""

from collections.abc import Collection, Iterable

import numpy as np
from msgspec import structs

from muster.framework import Counts, Framework, Mask, Nodes, SchedulingContext, Scope
from muster.framework.accounts import Credit
from muster.framework.guard import PluginError
from muster.model.pods import Pod
from muster.model.resources import Resources

_MOST_SHAPES = 8  # Only so many are matched against the nodes.


class NeededRoom:
    def __init__(self, framework: Framework, context: SchedulingContext) -> None:
        """No cycle may be in progress."""
        demands, nodes = context.demands, context.snapshot.nodes
        pods = [pod for demand in demands for pod in demand.pods]
        kinds = list({pod.shape: pod for pod in pods}.values())
        names = {name for pod in kinds for name in pod.requests}
        least, most = (
            {name: pick(pod.requests.get(name, 0) for pod in kinds) for name in names}
            for pick in (min, max)
        )
        for_any, for_all = _suitable(framework, context, kinds)
        usable = (for_any & (_copies(nodes, least) > 0)).nonzero()[0]
        places = _copies(nodes, most) * for_all
        if any(pod.shape.anti_affinity or pod.shape.host_ports for pod in kinds):
            places = np.minimum(places, 1)
        spare_places = max(int(places.sum()) - len(pods), 0)
        # With domains to choose or room to announce, no count says that there is enough.
        exact = any(d.required_topology or d.quorum.by_subgroup or d.min_resources for d in demands)
        self._nodes = {row.node.name for row in Nodes(context.snapshot, usable)}
        self._spare_nodes = 0 if exact else spare_places // int(places.max(initial=1)) // 2
        self._demands = [each for each in demands if not each.over]
        self._accounts = context.accounts

    def give_up(self, nodes: Collection[str], used: Iterable[Credit]) -> bool:
        """Let another workload have room on these nodes and this quota, if the gang can."""
        credits = list(used)
        for each in self._demands:
            asked = each.queue, each.cost
            if self._accounts.exceeded(
                *asked, may_borrow=each.preemptible, credits=[*each.credits, *credits]
            ):
                return False
            credits.append(Credit(*asked, -1))
        taken = self._nodes.intersection(nodes)
        if len(taken) > self._spare_nodes:
            return False
        self._nodes -= taken
        self._spare_nodes -= len(taken)
        return True


def _suitable(
    framework: Framework, context: SchedulingContext, kinds: list[Pod]
) -> tuple[Mask, Mask]:
    """The nodes that may suit some member whatever runs on them, and those that suit them all."""
    everywhere = np.ones(len(context.snapshot), np.bool_)
    try:
        with framework.cycle(structs.replace(context, outcome=None)):
            masks = [
                framework.judge(pod).feasible(context.snapshot, Scope.NODE)
                for pod in kinds[:_MOST_SHAPES]
                if not (pod.problem or framework.pre_predicate(pod))
            ]
    except PluginError:  # The gang's next cycle reports it.
        masks = []
    if not masks:
        return everywhere, ~everywhere
    for_any = everywhere if len(kinds) > _MOST_SHAPES else np.logical_or.reduce(masks)
    return for_any, np.logical_and.reduce(masks)


def _copies(nodes: Nodes, requests: Resources) -> Counts:
    copies = np.full(len(nodes), 2**31)
    for name, amount in requests.items():
        if amount:
            np.minimum(copies, nodes.free(name) // amount, out=copies)
    copies[copies < 0] = 0
    return copies
