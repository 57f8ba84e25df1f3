"""A pod needs the slices that run at one time, though Kubernetes counts each size by itself."""

import pytest

from tests.core.test_slices import with_agent
from tests.support.core import Core
from tests.support.jobs import Admitting, jobs
from tests.support.manifests import pod, queue, resource_quota, slice_of, sliced_node

NO_RESERVATIONS = {"actions": "allocate"}


def container(name, gb, count=1, **fields):
    limits = {resource: str(amount) for resource, amount in slice_of(gb, count).items()}
    return {"name": name, "image": "main", "resources": {"limits": limits}, **fields}


def init(gb, count=1):
    return container(f"init-{gb}", gb, count)


def sidecar(gb):
    return container(f"sidecar-{gb}", gb, restartPolicy="Always")


def staged(name, inits, *main_gb, **options):
    containers = [container(f"main-{at}", gb) for at, gb in enumerate(main_gb)]
    plain = {"containers": containers} if containers else {}
    return pod(name, initContainers=inits, **plain, **options)


PEAKS = [
    ([init(20)], [10], 20),
    ([init(10)], [20], 20),
    ([init(20), init(15), init(3, 7)], [], 21),
    ([init(20)], [12, 11], 23),
    ([init(10, 2)], [10, 5], 20),
    ([sidecar(4)], [10], 14),
    ([sidecar(4), init(20)], [10], 24),
    ([init(20), sidecar(4)], [10], 20),
    ([sidecar(10), init(10)], [5], 20),
]


@pytest.mark.parametrize(("inits", "main_gb", "peak"), PEAKS)
def test_a_pod_needs_a_card_as_large_as_its_peak(inits, main_gb, peak):
    core = Core(sliced_node("small", gb=peak - 1), staged("p", inits, *main_gb))
    assert f"no card as large as {peak}gb" in core.cause("p").message
    core.add(sliced_node("exact", gb=peak))
    assert core.bound == {"p": "exact"}


@pytest.mark.parametrize("restarts", [False, True])
def test_the_card_is_charged_with_the_peak(restarts):
    core = Core(sliced_node("n", gb=24), staged("p", [init(20)], 10), config=NO_RESERVATIONS)
    if restarts:
        core.restart()
    core.add_in_turn(pod("over", requests=slice_of(5)), pod("rest", requests=slice_of(4)))
    assert list(core.bound) == ["p", "rest"]


def test_a_queue_is_charged_with_the_peak():
    team = {"labels": {"muster.dev/queue": "team"}}
    core = Core(sliced_node("n", gb=80), queue("team", limit=0.5))
    core.add_in_turn(*(staged(f"p{number}", [init(20)], 10, **team) for number in range(3)))
    assert list(core.bound) == ["p0", "p1"]


def test_the_stage_with_the_most_slices_decides_the_mps_clients():
    core = Core(with_agent({"mostClients": 5}), config=NO_RESERVATIONS)
    core.add_in_turn(staged("a", [init(4)], 1, 1, 1), staged("b", [init(4)], 1, 1, 1))
    core.add_in_turn(staged("c", [init(4)], 1, 1), pod("d", requests=slice_of(1)))
    assert list(core.bound) == ["a", "c"]
    core.delete("Pod", "c", "d", "a")
    assert list(core.bound) == ["b"]


def test_every_size_on_a_sick_card_counts_against_what_the_kubelet_offers():
    bound = {"nodeName": "n", "annotations": {"muster.dev/gpu": "GPU-0"}}
    core = Core(with_agent({"healthy": False}, {}), staged("sick", [init(12)], 10, **bound))
    core.set_phase("Running", "sick")
    core.add(pod("main", requests=slice_of(10)), staged("init", [init(10)], 11))
    assert list(core.bound) == ["sick"]


@pytest.mark.parametrize(("first", "second"), [(20, 10), (10, 20)])
def test_no_pod_is_bound_before_all_its_sizes_are_advertised(first, second):
    core = Core(sliced_node("n", gb=24))
    core.agents_run = False
    core.add(staged("p", [init(first)], second))
    core.patch("Node", "n", {"status": {"allocatable": slice_of(20, "1")}})
    assert not core.bound
    core.patch("Node", "n", {"status": {"allocatable": slice_of(10, "2")}})
    assert "p" in core.bound


@pytest.mark.parametrize("order", [1, -1])
def test_pods_for_different_cards_take_turns_if_they_share_any_size(order):
    core = Core(sliced_node("n", 2, gb=24))
    core.kubelets_run = False
    core.add_in_turn(*[staged("a", [init(20)], 10), pod("b", requests=slice_of(10))][::order])
    [first] = core.bound
    core.set_phase("Running", first)
    assert len(core.bound) == 2


@pytest.mark.parametrize("gb", [20, 10])
def test_a_resource_quota_counts_every_size_as_kubernetes_does(gb):
    quota = resource_quota("q", {f"requests.nvidia.com/gpu-{gb}gb": 2})
    core = Admitting(quota, *jobs(3, team="default", template=staged("", [init(20)], 10)))
    assert core.resumed == ["j0", "j1"]
