"""Cards and their geometry. A size is in gb, and {10: 2} is two slices of 10."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.kube.wire.inventory import read_cards
from muster.model.errors import InputError
from muster.model.gpus import GPU, SlicedNode
from muster.model.profiles import (
    ProfileName,
    as_resources,
    extract_gpu_id,
    extract_profile_name,
    memory_of,
)
from muster.model.resources import total
from muster.model.wire import Metadata
from tests.support.core import Core
from tests.support.manifests import pod, slice_of, sliced_node


def slices(counts):
    return {ProfileName(gb): count for gb, count in (counts or {}).items()}


def card(gb, used=None, free=None, index=0):
    return GPU("Pretend", index, gb, slices(used), slices(free))


def labelled(**changes):
    labels = sliced_node("n", 3, gb=40)["metadata"]["labels"] | changes
    return read_cards(Metadata("n", labels={k: v for k, v in labels.items() if v is not None}))


@pytest.mark.parametrize(
    ("gb", "used", "free"),
    [
        (40, {10: 5}, {20: 1}),
        (30, {0: 1}, {}),
        (30, {}, {0: 1}),
        (30, {10: -1}, {}),
        (80, {1: 49}, {}),
    ],
)
def test_an_impossible_card_is_refused(gb, used, free):
    with pytest.raises(InputError):
        card(gb, used, free)


def test_an_exact_fit_is_valid():
    assert card(30, {10: 2}, {10: 1}).geometry == slices({10: 3})


@pytest.mark.parametrize(
    ("gb", "used", "free", "wanted", "geometry"),
    [
        (40, {10: 2}, {20: 1}, {}, None),
        (40, {}, {20: 2}, {20: 2}, None),
        (40, {20: 2}, {}, {10: 1, 20: 1}, None),
        (60, {10: 1}, {}, {10: 1, 20: 2}, {10: 2, 20: 2}),
        (40, {}, {}, {10: 5}, {10: 4}),
        (40, {}, {}, {20: 2, 10: 2, 5: 2}, {5: 2, 10: 2}),
        (40, {20: 1}, {10: 2}, {20: 1}, {20: 2}),
        (40, {10: 2}, {}, {20: 1}, {10: 2, 20: 1}),
        (45, {20: 1}, {10: 1, 15: 1}, {20: 1}, {20: 2}),
        (45, {20: 1}, {10: 1, 15: 1}, {30: 1, 31: 2, 32: 2}, None),
        # nos gets these four wrong.
        (40, {}, {10: 1}, {10: 3}, {10: 3}),
        (40, {}, {10: 1}, {10: 5}, {10: 4}),
        (40, {}, {10: 4}, {20: 1}, {10: 2, 20: 1}),
        (30, {}, {10: 2}, {10: 2, 20: 1}, None),
    ],
)
def test_update_geometry_for(gb, used, free, wanted, geometry):
    updated = card(gb, used, free).update_geometry_for(slices(wanted))
    assert (updated and updated.geometry) == (geometry and slices(geometry))


@settings(derandomize=True, database=None)
@given(st.lists(st.dictionaries(st.integers(1, 30), st.integers(1, 30), max_size=3), max_size=8))
def test_carving_never_touches_a_used_slice_or_overfills_a_card(wishes):
    gpu = card(80)
    for wanted in map(slices, wishes):
        carved = gpu.update_geometry_for(wanted) or gpu
        assert carved.used == gpu.used
        gpu = carved.add_pod(wanted) or carved
        assert memory_of(gpu.geometry) <= 80
        assert sum(gpu.geometry.values()) <= 48


def test_adding_a_pod_is_atomic_and_leaves_no_zero_counts():
    gpu = card(30, free={10: 1, 20: 1})
    assert gpu.add_pod(slices({10: 1, 20: 2})) is None
    full = gpu.add_pod(slices({10: 1, 20: 1}))
    assert (full.free, full.has_free_capacity) == ({}, False)


@pytest.mark.parametrize("label", ["count", "memory", "product"])
def test_each_label_is_needed(label):
    assert (
        f"nvidia.com/gpu.{label} is missing"
        in labelled(**{f"nvidia.com/gpu.{label}": None}).problem
    )


def test_cards_keep_their_indices_whichever_of_them_are_in_use():
    node = labelled().update_geometry_for(slices({10: 2})).charge("p", slice_of(20), ("1",))
    assert node.gpus == (card(40, free={10: 2}), card(40, {20: 1}, index=1), card(40, index=2))
    assert total(as_resources(gpu.geometry) for gpu in node.gpus) == slice_of(10, 2) | slice_of(20)


@pytest.mark.parametrize(
    ("gpus", "has_capacity"),
    [([card(10)], True), ([card(80, {5: 1})], True), ([card(20, {20: 1})], False), ([], False)],
)
def test_free_capacity(gpus, has_capacity):
    assert SlicedNode(tuple(gpus)).has_free_capacity is has_capacity


def test_a_node_gives_a_pod_free_slices_of_one_card():
    node = SlicedNode((card(10, free={10: 1}), card(30, free={10: 3}, index=1)))
    assert node.add_pod(slices({10: 2})).gpus[1] == card(30, {10: 2}, {10: 1}, index=1)
    assert node.add_pod(slices({10: 4})) is None


def test_a_row_shows_a_pods_cpu_and_its_slice():
    core = Core(sliced_node("n", gb=30), pod("p", requests=slice_of(10) | {"cpu": 1}))
    [row] = core.state.views.rows
    assert row.requested == slice_of(10) | {"cpu": 1000, "pods": 1}
    assert row.cards.gpus == (card(30, {10: 1}),)


def test_a_nodes_geometry_changes_only_if_it_has_a_card():
    assert SlicedNode((card(40, free={10: 2}),)).update_geometry_for(slices({20: 1}))
    assert labelled(**{"nvidia.com/gpu.count": "0"}).update_geometry_for(slices({20: 1})) is None


@pytest.mark.parametrize(("device", "gpu"), [("id-1::1", "id-1"), ("id-1", "id-1"), ("", "")])
def test_gpu_ids(device, gpu):
    assert extract_gpu_id(device) == gpu


@pytest.mark.parametrize("name", ["gpu", "10gb", "gpu-0gb", "gpu-10gb.shared", "mig-1g.10gb"])
def test_other_resources_are_not_slices(name):
    assert extract_profile_name(f"nvidia.com/{name}") is None
