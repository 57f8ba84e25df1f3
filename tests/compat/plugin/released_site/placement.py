"""Subsets, predicates and scores, for nodes and for cards."""

import numpy as np

from muster.framework import (
    Arguments,
    Catalog,
    Cause,
    Change,
    Counts,
    Demand,
    Depends,
    Framework,
    Groups,
    Mask,
    NodeRow,
    Nodes,
    Options,
    Plugin,
    Pod,
    Reason,
    Room,
    Scope,
    Scores,
    Subset,
    parse_arguments,
)
from muster.model.catalog import Namespace
from muster.model.gpus import GPU, SlicedNode

WHOLE = "nvidia.com/gpu"
EVERY_CHANGE = (
    (Change.NODE_ADDED | Change.NODE_REMOVED)
    | (Change.NODE_LABELS | Change.NODE_TAINTS | Change.NODE_CAPACITY)
    | (Change.POD_PLACED | Change.POD_RELEASED | Change.POD_CHANGED)
    | (Change.NAMESPACE | Change.STORAGE | Change.QUOTA | Change.NONE)
)


class _Options(Options, frozen=True):
    rack_gpus: int
    bonus: float = 1000.0


def _if_labelled(label: str, scope: Scope, **fields):
    return lambda pod: Depends(scope, **fields) if label in pod.labels else None


class Placement(Plugin):
    by_template = True

    def __init__(self, arguments: Arguments) -> None:
        self._options = parse_arguments(arguments, _Options)

    def on_plugin_init(self, framework: Framework) -> None:
        self._framework = framework
        framework.add_node_subset_fn(_roomiest_rack)
        framework.add_pre_predicate_fn(_banned)
        framework.add_predicate_fn(_faulty, _if_labelled("careful", Scope.NODE))
        framework.add_predicate_fn(_no_headroom, _headroom_depends)
        framework.add_predicate_fn(_occupied, depends=_if_labelled("alone", Scope.ROW))
        framework.add_predicate_fn(self._closed_to_namespace, self._namespace_depends)
        in_rack = _if_labelled("thirsty", Scope.DOMAIN, domain="rack")
        framework.add_batch_predicate_fn(self._over_budget, in_rack)
        anywhere = _if_labelled("follower", Scope.CLUSTER, relaxes=True)
        framework.add_batch_predicate_fn(_no_leader_yet, anywhere)
        framework.add_node_order_fn(self._cool_first, _if_labelled("hot", Scope.NODE))
        framework.add_batch_node_order_fn(self._emptiest_first)
        framework.add_node_map_fn(_tariff, _if_labelled("thrifty", Scope.NODE))
        framework.add_node_reduce_fn(self._cheapest_first)
        framework.add_card_predicate_fn(_card_is_shared, key=lambda pod: "private" in pod.labels)
        framework.add_card_order_fn(self._last_card_first)
        framework.wake_on(EVERY_CHANGE)

    def _namespace_depends(self, pod: Pod) -> Depends | None:
        catalog: Catalog = self._framework.snapshot.catalog
        depends = Depends(scope=Scope.NODE, key=pod.namespace, epoch=catalog.epoch(Namespace))
        return depends if "invited" in pod.labels else None

    def _closed_to_namespace(self, pod: Pod, row: NodeRow) -> str | None:
        namespace = self._framework.snapshot.catalog.of(Namespace).get(pod.namespace)
        invited = namespace is not None and namespace.labels.get("node") == row.node.name
        return None if invited else "node(s) did not invite the namespace"

    def _over_budget(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        cluster = nodes.snapshot.nodes
        racks: Groups = cluster.label("rack")
        busy: Counts = cluster.allocatable(WHOLE) - cluster.free(WHOLE)
        assert (busy == cluster.measure(_requested, WHOLE)).all()
        assert (racks.among([None]) == racks.where(lambda rack: rack is None)).all()
        assert set(racks.values()) == {row.node.labels.get("rack") for row in cluster}
        over = racks.total(busy) >= self._options.rack_gpus
        return {"node(s) were in a rack with no power to spare": over[nodes.rows]}

    def _cool_first(self, pod: Pod, row: NodeRow) -> float:
        return self._options.bonus * ("cool" in row.node.labels)

    def _emptiest_first(self, pod: Pod, nodes: Nodes) -> Scores:
        return self._options.bonus * ("roomy" in pod.labels) * nodes.free(WHOLE).astype(float)

    def _cheapest_first(self, pod: Pod, tariffs: Scores) -> Scores:
        return self._options.bonus * (tariffs.max() - tariffs)

    def _last_card_first(self, pod: Pod, row: NodeRow, gpus: list[GPU]) -> Scores:
        return self._options.bonus * np.array([float(gpu.index) for gpu in gpus])


def _roomiest_rack(demand: Demand, room: Room) -> list[Subset] | None:
    if not all("one-rack" in pod.labels for pod in demand.pods):
        return None
    assert {pod.gang_key for pod in demand.pods} == {demand.gang}
    racks = room.nodes.label("rack")
    fitting = room.members(racks.codes)[racks.codes] >= demand.needed
    names = sorted({rack for rack in racks.values() if rack}, reverse=True)
    masks = (racks.among([name]) & fitting for name in names)
    return [Subset(mask, mask) for mask in masks if mask.any()]


def _banned(pod: Pod) -> Cause | None:
    assert pod.uid
    assert pod.shape is not None
    assert all(owner.kind for owner in pod.owners)
    if "banned" not in pod.labels:
        return None
    message = f"{pod.name} may not have {pod.requests['cpu']} millicores in {pod.queue}."
    cause = Cause(reason=Reason.REFUSED, message=message, topic="banned")
    return Cause(cause.reason, cause.message, cause.topic)


def _faulty(pod: Pod, row: NodeRow) -> str | None:
    node = row.node
    assert (list(node.taints), node.cordoned) == ([], False)
    assert node.allocatable["cpu"] == 64_000
    return "node(s) had a GPU fault" if "fault" in node.labels else None


def _headroom_depends(pod: Pod) -> Depends | None:
    return Depends(Scope.ROOM, key=pod.requests.get(WHOLE)) if "headroom" in pod.labels else None


def _no_headroom(pod: Pod, row: NodeRow) -> str | None:
    wanted = pod.requests[WHOLE] + 1
    assert row.has_room({WHOLE: wanted}) == (row.free(WHOLE) >= wanted)
    return None if row.free(WHOLE) >= wanted else "node(s) had no GPU to spare"


def _occupied(pod: Pod, row: NodeRow) -> str | None:
    assert row.requested.get("pods", 0) == len(row.pods)
    return "node(s) had other pods" if row.pods else None


def _no_leader_yet(pod: Pod, nodes: Nodes) -> dict[str, Mask]:
    cluster = nodes.snapshot.nodes
    leaders = cluster.group_rows(_has_leader).map(int)
    in_led_rack = cluster.group(_label, "rack").total(leaders) > 0
    return {"node(s) were in a rack with no leader": ~in_led_rack[nodes.rows]}


def _has_leader(row: NodeRow) -> bool:
    return any("leader" in pod.labels for pod in row.pods)


def _label(node, key: str) -> str | None:
    return node.labels.get(key)


def _requested(row: NodeRow, resource: str) -> int:
    assert (row.cards is None) == ("muster.dev/gpu-slicing" not in row.node.labels)
    if row.cards is not None:
        return row.node.allocatable[resource] - row.free(resource)
    return row.requested.get(resource, 0)


def _tariff(pod: Pod, row: NodeRow) -> float:
    return float(row.node.labels.get("tariff", 0))


def _card_is_shared(pod: Pod, row: NodeRow, gpu: GPU) -> str | None:
    cards, others = row.cards, row.pods_on(gpu)
    assert isinstance(cards, SlicedNode)
    assert not cards.problem
    assert gpu in cards.gpus
    assert (gpu.id,) in cards.options(pod.requests)
    assert (gpu.model, gpu.memory_gb, gpu.healthy) == ("Pretend", 16, True)
    assert gpu.available_gb == 16 - 4 * sum(gpu.used.values())
    assert gpu.idle == (not others)
    assert all(gpu.id in other.cards for other in others)
    return "node(s) had only shared cards" if others and "private" in pod.labels else None
