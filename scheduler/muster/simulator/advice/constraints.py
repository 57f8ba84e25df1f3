"""Levers that open nodes which a gang may not use now."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from muster.model.constraints import Shape, Toleration
from muster.model.errors import listed
from muster.model.gangs import GangSpec
from muster.model.nodes import Node, Taint
from muster.model.pods import Pod
from muster.model.selectors import LabelSelector
from muster.simulator.advice.levers import Case, Change, Edit, Lever, Move, only
from muster.state.events import Event, NodeUpdated

_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
# These mark nodes that are sick, or are about to go.
_NOT_TO_TOLERATE = ("node.kubernetes.io/", "node.cloudprovider.", "ToBeDeletedBy", "karpenter.sh/")
_MOST_TAINTS = 6
_DROPPABLE: dict[str, tuple[str, str, Any]] = {
    "required_nodes": ("DropNodeAffinity", "required node affinity", None),
    "affinity": ("DropPodAffinity", "required pod affinity", ()),
    "anti_affinity": ("DropPodAntiAffinity", "required pod anti-affinity", ()),
    "host_ports": ("DropHostPorts", "host ports", ()),
}


def is_open_to(pod: Pod, node: Node) -> bool:
    """A first filter, by labels and taints. Whether the pod can go there is for a plan to show."""
    shape, terms = pod.shape, pod.shape.required_nodes
    attracted = terms is None or any(
        LabelSelector(term.match_expressions).matches(node.labels) for term in terms
    )
    return attracted and shape.node_selector.matches(node.labels) and not _barring(pod, node)


def relaxing(case: Case) -> Iterator[Lever]:
    kinds = list({pod.shape: pod for pod in (*case.pods, *case.expected)}.values())
    nodes = [row.node for row in case.views.rows]
    if cordoned := [
        node.name
        for node in nodes
        if node.cordoned and any(is_open_to(pod, _uncordoned(node)) for pod in kinds)
    ]:
        yield _uncordoning(cordoned)
    taints = Counter(each for node in nodes for pod in kinds for each in _barring(pod, node))
    tolerable = [
        each for each, _ in taints.most_common() if not each.key.startswith(_NOT_TO_TOLERATE)
    ]
    for taint in tolerable[:_MOST_TAINTS]:
        yield _tolerating(case, taint)
    for key in sorted({each.key for pod in kinds for each in pod.shape.node_selector.requirements}):
        yield _dropping_selector(case, key)
    for field, (action, name, nothing) in _DROPPABLE.items():
        if any(getattr(pod.shape, field) != nothing for pod in kinds):
            change = Change(action, f"Resubmit it without its {name}")
            yield only(case.offer(change, _replacing(case, field, nothing), in_place=False))
    if any(each.required for pod in kinds for each in pod.shape.spread):
        text = "Resubmit it with ScheduleAnyway in its topology spread constraints"
        edit = case.edit_pods(_spread_if_possible)
        yield only(case.offer(Change("RelaxSpread", text), edit, in_place=False))
    if levels := case.spec.required_topology:
        text = f"Make its required topology, {', '.join(levels)}, a preferred one"
        edit = case.state(GangSpec(required_topology=(), preferred_topology=levels))
        yield only(
            case.offer(Change("PreferTopology", text), edit, in_place=not case.has_fixed_group)
        )
    if levels := case.spec.subgroup_topology:
        text = f"Drop the rule that keeps each of its blocks in one {', '.join(levels)}"
        edit = case.edit_settings(lambda spec: structs.replace(spec, subgroup_topology=None))
        yield only(case.offer(Change("DropSubgroupTopology", text), edit))


def _barring(pod: Pod, node: Node) -> list[Taint]:
    return [
        taint
        for taint in (*node.taints, *([_CORDON] if node.cordoned else []))
        if pod.shape.is_barred_by(taint)
    ]


def _uncordoned(node: Node) -> Node:
    taints = tuple(each for each in node.taints if each.key != _CORDON.key)
    return structs.replace(node, cordoned=False, taints=taints)


def _uncordoning(names: list[str]) -> Lever:
    def at(count: int) -> Move:
        chosen = set(names[:count])

        def edit(objects: list[Event]) -> list[Event]:
            return [
                NodeUpdated(_uncordoned(each.node))
                if isinstance(each, NodeUpdated) and each.node.name in chosen
                else each
                for each in objects
            ]

        change = Change("Uncordon", f"Uncordon {listed(names[:count])}", tuple(names[:count]))
        return Move((change,), edit)

    return Lever(at, len(names), taken_by=lambda pods: len({p.node for p in pods} & set(names)))


def _reshaped(pod: Pod, **fields: object) -> Pod:
    shape: Shape = structs.replace(pod.shape, **fields)
    return structs.replace(pod, shape=shape)


def _replacing(case: Case, field: str, value: object) -> Edit:
    return case.edit_pods(lambda pod: _reshaped(pod, **{field: value}))


def _tolerating(case: Case, taint: Taint) -> Lever:
    toleration = Toleration(taint.key, "Equal", taint.value, taint.effect)
    text = f"Tolerate the taint {taint.key}{taint.value and '='}{taint.value}:{taint.effect}"
    values = {"key": taint.key, "value": taint.value, "effect": taint.effect}
    edit = case.edit_pods(lambda p: _reshaped(p, tolerations=(*p.shape.tolerations, toleration)))
    # Tolerations can be added to a pod, but not to the template of a running owner's later stage.
    change = Change("Tolerate", text, values=values)
    return only(case.offer(change, edit, in_place=not case.expected))


def _dropping_selector(case: Case, key: str) -> Lever:
    def without(pod: Pod) -> Pod:
        kept = tuple(each for each in pod.shape.node_selector.requirements if each.key != key)
        return _reshaped(pod, node_selector=LabelSelector(kept))

    text = f"Resubmit it without {key} in its nodeSelector"
    change = Change("DropNodeSelector", text, values={"key": key})
    return only(case.offer(change, case.edit_pods(without), in_place=False))


def _spread_if_possible(pod: Pod) -> Pod:
    spread = tuple(structs.replace(each, required=False) for each in pod.shape.spread)
    return _reshaped(pod, spread=spread)
