"""Sorts the members of gangs into sets of interchangeable ones, and those by how hard they are."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np
from msgspec import Struct

from muster.cycle.work import Resumable, Work
from muster.framework import Demand, Framework, Mask, NodeRow, Snapshot
from muster.framework.columns import Counts
from muster.framework.evaluator import PodEvaluator
from muster.framework.snapshot import Nodes
from muster.model.causes import Cause
from muster.model.nodes import HOSTNAME
from muster.model.pods import Pod
from muster.model.quorum import Path
from muster.model.resources import Resources

_UNLIMITED = 2**31


class PodSet(Struct, frozen=True, eq=False):
    """Members of one gang that ask for the same, pass the same predicates and count alike.

    A pod set is always placed from the front. Every quorum needs its leaders, so those that are
    otherwise like the rest stand in front. Only among sub-groups do they have their own pod sets.
    """

    demand: Demand
    requests: Resources
    members: list[PodEvaluator]
    template: int  # Equal for one gang's pod sets that differ only in the group that they are in.

    @property
    def evaluator(self) -> PodEvaluator:
        return self.members[0]

    def room(self, draft: Snapshot, feasible: Mask) -> int:
        """How many such pods the feasible nodes have resources for."""
        return int(self.copies(Nodes(draft, feasible.nonzero()[0])).sum())

    def copies(self, nodes: Nodes, room: Callable[[NodeRow, str], int] = NodeRow.free) -> Counts:
        """How many such pods each node has resources for."""
        copies = np.full(len(nodes), _UNLIMITED)
        for name, amount in self.requests.items():
            np.minimum(copies, nodes.room(room, name) // amount, out=copies)
        copies[copies < 0] = 0
        return copies

    def most_per_node(self, nodes: Nodes) -> Counts | int:
        """Members that want the same host port, or that repel each other, never share a node."""
        pod = self.evaluator.pod
        if pod.shape.host_ports:
            return 1
        for term in pod.shape.anti_affinity:
            applies = term.topology_key == HOSTNAME and pod.namespace in term.namespaces
            if applies and term.selector and term.selector.matches(pod.labels):
                return np.where(nodes.label(HOSTNAME).among([None]), _UNLIMITED, 1)
        return _UNLIMITED


def interchangeable(
    framework: Framework,
    demand: Demand,
    work: Work,
    reject: Callable[[tuple[Pod, Cause]], None],
    *,
    leaders_apart: bool,
) -> Resumable[list[list[list[PodEvaluator]]]]:
    """For each of a gang's templates, the members of each pod set. Runs the pre-predicates."""
    quorum = demand.quorum
    # By what they ask for, and then by their group in the quorum. Leaders are under None.
    kinds: dict[Hashable, dict[Path | None, list[PodEvaluator]]] = {}
    last: PodEvaluator | None = None
    for pod in demand.pods:
        yield from work.spend(load=0.2)
        if cause := pod.problem or framework.pre_predicate(pod):
            reject((pod, cause))
            continue
        if last and framework.by_template and _are_replicas(pod, last.pod):
            last = last.for_replica(pod)
        else:
            last = framework.judge(pod)
            groups = kinds.setdefault((pod.shape.requests, last.signature), defaultdict(list))
        in_front = pod.uid in quorum.leaders and not leaders_apart
        groups[None if in_front else quorum.path(pod)].append(last)
    result = []
    for groups in kinds.values():
        leaders = groups.pop(None, [])
        first, *others = groups.values() or [[]]
        result.append([leaders + first, *others])
    return result


def by_template(pod_sets: Iterable[PodSet]) -> dict[int, PodSet]:
    """One pod set of each template."""
    return {each.template: each for each in pod_sets}


def hardest_first(
    pod_sets: list[PodSet], snapshot: Snapshot, work: Work
) -> Resumable[list[PodSet]]:
    templates, difficulty = by_template(pod_sets), {}
    for template, pod_set in templates.items():
        difficulty[template] = _difficulty(pod_set, snapshot)
        yield from work.spend(1)
    order = sorted(difficulty, key=difficulty.__getitem__)
    # Templates with claims swap places, since a member keeps the devices that it has got.
    claiming = [each for each in order if templates[each].evaluator.pod.shape.device_claims]
    choices = {}
    for template in claiming if len(claiming) > 1 else ():
        evaluator = templates[template].evaluator
        choices[template] = evaluator.relaxes, evaluator.candidate_devices(snapshot)
        yield from work.spend(1)
    swapped = dict(zip(choices, sorted(choices, key=choices.__getitem__), strict=True))
    rank = {swapped.get(template, template): at for at, template in enumerate(order)}
    return sorted(pod_sets, key=lambda each: rank[each.template])


def _difficulty(pod_set: PodSet, snapshot: Snapshot) -> tuple[bool, float, list[int]]:
    """Pod sets that others can open nodes for go last. Then the fewer places, the earlier."""
    evaluator = pod_set.evaluator
    nodes = Nodes(snapshot, evaluator.feasible(snapshot).nonzero()[0])
    shares = [nodes.free(name) / amount for name, amount in pod_set.requests.items()]
    places = float(np.minimum.reduce(shares).sum())
    return evaluator.relaxes, places, [-amount for _, amount in evaluator.pod.shape.requests]


def _are_replicas(pod: Pod, other: Pod) -> bool:
    alike = pod.shape is other.shape and not pod.shape.claims
    alike = alike and pod.run_seconds == other.run_seconds
    return alike and pod.labels == other.labels and pod.annotations == other.annotations
