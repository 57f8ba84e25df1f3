"""Groups a gang's pods into the few pod sets that one ProvisioningRequest may have."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import IntEnum, auto

import msgspec
from msgspec import structs

from muster.model.constraints import Shape
from muster.model.pods import Pod
from muster.model.provisioning import PodSet
from muster.model.resources import largest

# Both are the API's own bounds.
MOST_POD_SETS = 32
_MOST_PODS_IN_A_SET = 16_384


class _Ignoring(IntEnum):
    """Each step tells fewer pods apart, and includes the steps before it."""

    PREFERENCES = auto()
    CLAIMS = auto()
    OTHER_PODS = auto()
    SMALL_DIFFERENCES = auto()  # In CPU, memory and storage, up to a factor of two.


def pod_sets(pods: Sequence[Pod]) -> tuple[PodSet, ...]:
    """In an order that does not depend on the pods'. Empty if they differ too much."""
    for ignoring in _Ignoring:
        groups = _grouped(pods, ignoring)
        if sum(len(_counts(each)) for _, each in groups) <= MOST_POD_SETS:
            sets = (each for shape, alike in groups for each in _sets_of(shape, alike))
            return tuple(sorted(sets, key=identity))
    return ()


def identity(pod_set: PodSet) -> bytes:
    """The same in every process. Labels are left out, since controllers edit them."""
    return msgspec.json.encode((pod_set.shape, pod_set.count), order="deterministic")


def _grouped(pods: Sequence[Pod], ignoring: _Ignoring) -> list[tuple[Shape, list[Pod]]]:
    shapes = {shape: _reduced(shape, ignoring) for shape in {pod.shape for pod in pods}}
    selected = {key for shape in shapes.values() for key in _selected_labels(shape)}
    groups: dict[tuple[Shape, Hashable], list[Pod]] = defaultdict(list)
    for pod in pods:
        labels = frozenset(each for each in pod.labels.items() if each[0] in selected)
        groups[shapes[pod.shape], labels].append(pod)
    return [(shape, alike) for (shape, _), alike in groups.items()]


def _reduced(shape: Shape, ignoring: _Ignoring) -> Shape:
    spread = tuple(each for each in shape.spread if each.required)
    shape = structs.replace(shape, preferred_nodes=(), preferred_pods=(), spread=spread)
    if ignoring >= _Ignoring.CLAIMS:
        shape = structs.replace(shape, claims=())
    if ignoring >= _Ignoring.OTHER_PODS:
        shape = structs.replace(shape, affinity=(), anti_affinity=(), spread=())
    if ignoring >= _Ignoring.SMALL_DIFFERENCES:
        sizes = ((name, n if "/" in name else n.bit_length()) for name, n in shape.requests)
        shape = structs.replace(shape, requests=tuple(sizes))
    return shape


def _selected_labels(shape: Shape) -> Iterator[str]:
    selectors = [term.selector for term in (*shape.affinity, *shape.anti_affinity)]
    for selector in filter(None, (*selectors, *(each.selector for each in shape.spread))):
        yield from (each.key for each in selector.requirements)


def _sets_of(shape: Shape, pods: list[Pod]) -> Iterator[PodSet]:
    requests = largest(dict(each) for each in {pod.shape.requests for pod in pods})
    shape = structs.replace(shape, requests=tuple(sorted(requests.items())))
    labels = dict(pods[0].labels)
    for pod in pods:
        labels = {key: value for key, value in labels.items() if pod.labels.get(key) == value}
    return (PodSet(shape, labels, pods[0].priority, count) for count in _counts(pods))


def _counts(pods: list[Pod]) -> list[int]:
    return [min(left, _MOST_PODS_IN_A_SET) for left in range(len(pods), 0, -_MOST_PODS_IN_A_SET)]
