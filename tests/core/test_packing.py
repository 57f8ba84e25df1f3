"""Which node and card a pod gets among those that it fits, and what that learns from."""

from itertools import permutations

import pytest
from msgspec import structs

from muster.model.constraints import Shape
from muster.model.errors import InputError
from muster.model.pods import Pod
from muster_plugins.packing.mix import RecentPods
from tests.bench.packing import BEST_FIT, MUSTER, report
from tests.bench.replay import NODE_LIST, replay
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, slice_of, sliced_node


def strategy(name):
    return {"tiers": [{"plugins": [{"name": "packing", "arguments": {"strategy": name}}]}]}


def on_card(name, gb, node_name, card=0):
    cards = {"muster.dev/gpu": str(card)}
    running = pod(name, requests=slice_of(gb), nodeName=node_name, annotations=cards)
    return running | {"status": {"phase": "Running", "startTime": "2023-01-01T00:00:00Z"}}


def teach(core, count=7, **wishes):
    """Let pods of one kind come and go."""
    for number in range(count):
        core.add(pod(f"seen-{number}", **wishes))
        core.delete("Pod", f"seen-{number}")


def test_whole_gpus_fill_one_node_after_another():
    core = Core(*nodes(3, 4))
    core.add_in_turn(*(pod(f"p{number}", 1) for number in range(6)))
    assert list(core.bound.values()) == ["n1"] * 4 + ["n2"] * 2


def slices_in_turn(core, sizes):
    core.add_in_turn(*(pod(f"s{n}", requests=slice_of(gb)) for n, gb in enumerate(sizes)))
    return {(core.bound[f"s{n}"], core.cards(f"s{n}")) for n in range(len(sizes))}


def test_four_halves_fill_two_cards_and_leave_a_whole_one():
    core = Core(sliced_node("n", 4, gb=81))  # An 80 GB H100 has 81,559 MiB.
    assert len(slices_in_turn(core, [40] * 4)) == 2
    core.add(pod("whole", 1))
    assert "whole" in core.bound


@pytest.mark.parametrize("cards_per_node", [1, 3])
@pytest.mark.parametrize(("card_gb", "gb"), [(80, 40), (81, 20), (80, 30), (24, 7), (46, 12)])
def test_like_slices_fill_one_card_after_another(card_gb, gb, cards_per_node):
    core = Core(*(sliced_node(f"n{n}", cards_per_node, gb=card_gb) for n in range(3)))
    used = slices_in_turn(core, [gb] * (card_gb // gb * 2))
    assert (len(used), len({name for name, _ in used})) == (2, 2 if cards_per_node == 1 else 1)


@pytest.mark.parametrize("card_gb", [80, 81])
@pytest.mark.parametrize(
    "sizes",
    sorted({*permutations([10, 20, 30]), *permutations([40, 20, 20]), *permutations([40, 30, 10])}),
)
def test_the_first_few_slices_share_a_card_in_any_order(card_gb, sizes):
    assert len(slices_in_turn(Core(sliced_node("n", 4, gb=card_gb)), sizes)) == 1


def test_a_gap_that_the_usual_pods_need_is_worth_more_than_an_empty_card():
    core = Core(sliced_node("n", 2), on_card("a", 10, "n", 0))
    teach(core, requests=slice_of(6))
    core.add(pod("p", requests=slice_of(2)))
    assert core.cards("p") == "1"


def test_an_empty_node_is_kept_for_bigger_pods_than_any_seen():
    core = Core(*nodes(2, 8), pod("half", 4, nodeName="n2"))
    teach(core, gpus=4)
    core.add(pod("p", 1))
    assert core.bound["p"] == "n2"


@pytest.mark.parametrize("resource", ["amd.com/gpu", "nvidia.com/mig-1g.10gb"])
def test_other_gpus_are_packed_too(resource):
    core = Core(*nodes(2, 0, resources={resource: "4"}))
    core.add(pod("first", requests={resource: 1}, nodeName="n2"), pod("p", requests={resource: 1}))
    assert core.bound["p"] == "n2"


# A 2gb slice spoils a gap of 6 for 6gb pods but not for 4gb ones, and a gap of 8 the other way.
@pytest.mark.parametrize(("usual_gb", "gap"), [(6, 8), (4, 6)])
class TestTheMixDecides:
    def test_the_node(self, usual_gb, gap):
        core = Core(sliced_node("gap-6"), sliced_node("gap-8"))
        core.add(on_card("a", 10, "gap-6"), on_card("b", 8, "gap-8"))
        teach(core, requests=slice_of(usual_gb))
        core.add(pod("p", requests=slice_of(2)))
        assert core.bound["p"] == f"gap-{gap}"

    def test_the_card(self, usual_gb, gap):
        core = Core(sliced_node("n", 2), on_card("a", 10, "n", 0), on_card("b", 8, "n", 1))
        teach(core, requests=slice_of(usual_gb))
        core.add(pod("p", requests=slice_of(2)))
        assert core.cards("p") == {6: "0", 8: "1"}[gap]

    def test_between_cards_of_different_sizes(self, usual_gb, gap):
        core = Core(sliced_node("gap-6", gb=6), sliced_node("gap-8", gb=8))
        teach(core, requests=slice_of(usual_gb))
        core.add(pod("p", requests=slice_of(2)))
        assert core.bound["p"] == f"gap-{gap}"

    def test_after_a_restart(self, usual_gb, gap):
        core = Core(sliced_node("gap-6", gb=6), sliced_node("gap-8", gb=8))
        core.add(sliced_node("full", 7, gb=usual_gb))
        core.add(*(on_card(f"old-{card}", usual_gb, "full", card) for card in range(7)))
        core.restart()
        core.add(pod("p", requests=slice_of(2)))
        assert core.bound["p"] == f"gap-{gap}"


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize(("resource", "unit"), [("cpu", ""), ("memory", "Gi")])
def test_a_hungry_pod_goes_where_it_strands_no_gpu(resource, unit, gpus):
    core = Core(
        node("lean", gpus=2, **{resource: f"16{unit}"}),
        node("rich", gpus=4, **{resource: f"64{unit}"}),
    )
    teach(core, gpus=1, requests={resource: f"8{unit}"})
    core.add(pod("p", gpus, requests={resource: f"14{unit}"}))
    assert core.bound["p"] == "rich"


def requiring(**term):
    required = {"nodeSelectorTerms": [term]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


@pytest.mark.parametrize(
    "wishes",
    [
        {"nodeSelector": {"model": "rare"}},
        {"affinity": requiring(matchExpressions=[{"key": "model", "operator": "Exists"}])},
        {
            "affinity": requiring(
                matchFields=[{"key": "metadata.name", "operator": "In", "values": ["rare"]}]
            )
        },
    ],
)
def test_nodes_that_choosy_pods_need_are_left_to_them(wishes):
    core = Core(node("rare", gpus=2, labels={"model": "rare"}), *nodes(5, 8))
    teach(core, gpus=1, **wishes)
    core.add(pod("p", 1))
    assert core.bound["p"] == "n1"


def test_whole_gpus_come_from_a_plain_node_while_slices_are_in_demand():
    core = Core(sliced_node("sliced", 2), node("plain", gpus=8))
    teach(core, requests=slice_of(4))
    core.add(pod("p", 1))
    assert core.bound["p"] == "plain"


@pytest.mark.parametrize("name", ["keep-usable", "spread", "best-fit"])
def test_pods_without_gpus_spread_over_nodes_without_gpus(name):
    core = Core(node("gpu"), sliced_node("sliced"), *nodes(2, 0), config=strategy(name))
    core.add_in_turn(*(pod(f"p{number}", requests={"cpu": 1}) for number in range(4)))
    assert list(core.bound.values()) == ["n1", "n2", "n1", "n2"]


def test_spread_takes_the_emptiest_node():
    core = Core(*nodes(3, 8), *gang("g", [1, 1, 1]), config=strategy("spread"))
    assert sorted(core.bound.values()) == ["n1", "n2", "n3"]


@pytest.mark.parametrize(("name", "card"), [("spread", "1"), ("best-fit", "2")])
def test_the_plain_strategies_choose_a_card_by_its_free_memory(name, card):
    core = Core(sliced_node("n", 3), config=strategy(name))
    core.add(on_card("a", 4, "n", 0), on_card("b", 10, "n", 2), pod("p", requests=slice_of(2)))
    assert core.cards("p") == card


def test_an_unknown_strategy_is_refused():
    with pytest.raises(InputError, match=r"packing.*strategy"):
        Core(config=strategy("tetris"))


def arriving(gpus, count):
    requests = {"nvidia.com/gpu": gpus}
    template = Pod("", "default", "", requests, Shape(tuple(requests.items())))
    return [structs.replace(template, uid=f"{gpus}-{number}") for number in range(count)]


def shares(arrivals):
    return {each.request.whole_gpus: share for each, share in arrivals.mix.items()}


def test_a_pod_counts_once_however_often_it_is_tried():
    arrivals = RecentPods()
    for _ in range(10):
        arrivals.add(arriving(8, 1))
    arrivals.add(arriving(1, 3))
    assert shares(arrivals) == {8: 0.25, 1: 0.75}


def test_old_pods_are_forgotten():
    arrivals = RecentPods()
    arrivals.add(arriving(8, 100))
    arrivals.add(arriving(1, 10_000))
    assert shares(arrivals) == {1: 1.0}


def test_more_of_the_same_keeps_the_scores_cached():
    arrivals, pods = RecentPods(), arriving(1, 100)
    arrivals.add(pods[:1])
    first = arrivals.mix
    arrivals.add(pods)
    assert arrivals.mix is first


@pytest.mark.parametrize("name", [None, "best-fit"])
@pytest.mark.parametrize(
    ("line", "allocated"),
    [
        ("1000,1024,1,500,", 100),
        ("1000,1024,1,400,", 80),  # A fifth of each card is left over.
        ("1000,1024,1,1000,A", 50),  # Only one of the nodes will do.
        ("8000,1024,1,1000,", 40),  # CPU runs out first.
    ],
)
def test_the_replay_of_a_tiny_trace(tmp_path, name, line, allocated):
    machines = "sn,cpu_milli,memory_mib,gpu,model\na,16000,65536,5,A\nb,16000,65536,5,B\n"
    (tmp_path / NODE_LIST).write_text(machines)
    header = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec"
    (tmp_path / "openb_pod_list_tiny.csv").write_text(f"{header}\np,{line}\n")
    curve = replay(tmp_path, "tiny", seed=1, strategy=name)
    assert curve[20] == 20
    assert 125 < max(curve) <= 130
    assert curve[max(curve)] == allocated


@pytest.mark.parametrize(
    ("policy", "figure", "passes"),
    [(MUSTER, 95.4, True), (MUSTER, 95.39, False), (BEST_FIT, 92.6, True), (BEST_FIT, 93.6, False)],
)
def test_the_benchmark_fails_when_a_target_is_missed(policy, figure, passes):
    assert report("default", policy, [{100: figure, 130: figure}]) is passes
