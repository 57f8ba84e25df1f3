"""Whatever one tenant submits, another's small pod waits for little work, and order still holds."""

import json

import pytest

from muster.cycle.run import run_cycle
from muster.state.admission import giving_way
from muster.state.admission.giving_way import DOUBLING_SECONDS, FIRST_ALLOWANCE
from muster.state.queue.active import WORK_PER_TURN
from tests.core.test_cost_of_waiting import calls_of
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, queue
from tests.support.workloads import in_namespace

NOISY = {"metadata": {"namespace": "noisy"}}
HOST, REQUIRED = "kubernetes.io/hostname", "requiredDuringSchedulingIgnoredDuringExecution"


class Served(Core):
    """Drives cycles as the service does. One of `arrivals` comes once each noisy cycle is begun."""

    def __init__(self, *manifests):
        self.arrivals, self.waited, self.gave_way = [], [], 0
        super().__init__(*manifests)

    def step(self):
        if produced := self.state.settle(self.now):
            for effect in produced:
                self._perform(effect)
        elif not self.state.has_work:
            return False
        elif attempt := self.state.open_attempt(self.now):
            self.tried.append(attempt.gang.name)
            is_noisy = attempt.gang.namespace == "noisy"
            arrival = [self.arrivals.pop(0)] if is_noisy and self.arrivals else []
            outcome = self._drive(attempt, arrival)
            self.waited += [self.framework.stopwatch.work] * len(arrival)
            self.gave_way += outcome is None
            if not self.state.withdraw_attempt(outcome, self.now):
                self.state.close_attempt(outcome, f"plan-{next(self._serial)}", self.now)
            self.add(*arrival, run=False)
        return True

    def _drive(self, attempt, arrival):
        cycle, waiting = run_cycle(self.framework, attempt.context, pytest.fail), []
        for manifest in arrival:
            manifest["metadata"].setdefault("namespace", "default")
            manifest["metadata"]["uid"] = manifest["metadata"]["name"]
            waiting.append(self._kind(manifest).updated(json.dumps(manifest).encode()))
        try:
            while True:
                next(cycle)
                if self.state.should_give_way(waiting, self.now):
                    cycle.close()
                    return None
                waiting = []
        except StopIteration as finished:
            return finished.value


def small(count, gpus=1, **options):
    return [pod(f"small{n}", gpus, **options) for n in range(count)]


def racked(count, per_rack):
    return [node(f"n{n}", labels={"rack": f"r{n // per_rack}"}) for n in range(count)]


def apart(key, *apps):
    terms = [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": each}}} for each in apps]
    return {"labels": {"app": apps[0]}, "affinity": {"podAntiAffinity": {REQUIRED: terms}}}


def endless_search():
    """Thirteen gangs for twelve racks."""
    settings = {"gang-group": ",".join(f"g{n}" for n in range(13)), "required-topology": "rack"}
    return [each for n in range(13) for each in gang(f"g{n}", [8] * 3, settings=settings, **NOISY)]


def test_an_endless_search_gives_way_to_each_small_pod():
    core = Served(*racked(48, 4))
    core.arrivals = small(5)
    core.add(*endless_search(), run=False)
    while "small4" not in core.bound:
        core.step()
    assert max(core.waited) < 8 * FIRST_ALLOWANCE


def test_a_slow_gang_cannot_starve():
    core = Served(*nodes(100, 8), *(pod(f"old{n}", 7, nodeName=f"n{n + 1}") for n in range(100)))
    core.arrivals = small(100, 0, requests={"cpu": "1m"})
    core.add(*gang("large", [1] * 500, **NOISY), run=False)
    started = core.now
    while not core.cause("noisy/large-0"):
        core.step()
        core.now += 0.25
    assert core.gave_way
    assert core.arrivals
    assert core.now < started + 6 * DOUBLING_SECONDS


@pytest.mark.parametrize(
    ("room", "limit", "passes"),
    [(50, None, False), (60, None, True), (60, 400, False)],
    ids=["room is tight", "room to spare", "quota is tight"],
)
def test_a_small_pod_passes_a_large_gang_only_if_that_still_starts(room, limit, passes):
    core = Served(*nodes(room, 8), *([queue("default", limit=limit)] if limit else []))
    core.arrivals = small(1)
    core.add(*gang("large", [1] * 400, **NOISY))
    assert core.gave_way == 1
    assert (len(core.bound) - passes, "small0" in core.bound) == (400, passes)
    assert core.tried[:3] == ["large", "small0", "large"]


def test_a_pod_on_nodes_that_a_tight_gang_cannot_use_passes_it():
    core = Served(*(node(f"n{n}", labels={"pool": str(n > 0)}) for n in range(51)))
    core.arrivals = small(1, nodeSelector={"pool": "False"})
    core.add(*gang("large", [1] * 400, nodeSelector={"pool": "True"}, **NOISY))
    assert (core.tried, len(core.bound)) == (["large", "small0", "large"], 401)


@pytest.mark.parametrize(
    "arrival", [pod("own", 1, **NOISY), gang("rival", [1] * 9)[0]], ids=["own pod", "large gang"]
)
def test_a_cycle_gives_way_to_nothing_else(arrival):
    core = Served(*nodes(60, 8))
    core.arrivals = [arrival]
    core.add(*gang("large", [1] * 400, **NOISY))
    assert (core.gave_way, "noisy/large-0" in core.bound) == (0, True)


@pytest.mark.parametrize("gpus", [0, 9], ids=["placed", "refused"])
def test_a_few_costly_pods_use_up_their_tenants_turn(gpus):
    core = Core(*nodes(4, 8), pod("running", 4), config={"actions": "allocate"})
    terms = (apart(HOST, *(f"a{n}-{each}" for each in range(100))) for n in range(20))
    noise = (pod(f"noise{n}", gpus, **each, **NOISY) for n, each in enumerate(terms))
    core.add(*noise, pod("small", 1))
    assert 2 <= core.tried.index("small") <= 1 + WORK_PER_TURN // 100


def test_members_that_lack_domains_are_refused_without_a_search():
    core = Core(*racked(60, 3))
    core.add(*gang("g", [1 + n % 4 for n in range(21)], **apart("rack", "g")))
    assert "room was found for 20" in core.cause("g-0").message
    assert core.framework.stopwatch.steps < 100
    core.add(pod("other", 1))
    assert core.tried == ["g", "other"]
    core.add(node("more", labels={"rack": "new"}))
    assert len(core.bound) == 22


def test_nodes_without_the_label_take_any_number_of_such_members():
    core = Core(node("a", gpus=3, labels={"rack": "r"}), node("b", gpus=4))
    core.add(*gang("g", [3, 2, 2], **apart("rack", "g")))
    assert len(core.bound) == 3


def test_edits_have_a_large_gang_tried_once_a_second_and_only_if_muster_reads_them():
    core = Core(*nodes(30, 8), *(pod(f"old{n}", 8) for n in range(30)))
    core.add(*gang("h", [1] * 1000))
    core.wait(20)

    def cycles(key):
        core.tried.clear()
        for n in range(10):
            core.patch("Pod", "h-0", {"metadata": {"annotations": {key: f"{60 + n}s"}}})
            core.wait(0.05)
        core.wait(5)
        return core.tried.count("h")

    assert cycles("example.com/note") == 0
    assert cycles("muster.dev/wait-time") == 2  # For the first edit, and for all the rest.


def test_terms_cost_no_look_at_the_pods_or_terms_that_they_cannot_match():
    def calls(running):
        core = Core(*nodes(20, 8))
        for n in range(running):
            terms = apart(HOST, *(f"old{n}-{each}" for each in range(10)))
            core.add(pod(f"old{n}", nodeName=f"n{n % 19 + 2}", **terms), run=False)
        core.add(pod("first", 1, **apart(HOST, "first")))
        core.add(pod("new", 1, **apart(HOST, *map(str, range(100)))), run=False)
        core.state.settle(core.now)
        context = core.state.open_attempt(core.now).context
        return calls_of(lambda: [*run_cycle(core.framework, context, pytest.fail)])

    assert calls(200) < 1.5 * calls(20)


@pytest.mark.parametrize("size", [1, 9], ids=["pod", "large gang"])
def test_a_small_pod_passes_nobody_but_the_gang_that_gave_way(size):
    pool, team = {"nodeSelector": {"pool": "spare"}}, in_namespace("team")
    core = Served(*racked(48, 4), node("spare", gpus=size, labels={"pool": "spare"}))
    core.add(pod("old", size, **pool), pod("share", requests={"cpu": "1m"}, **team))
    # Neither may pass anyone itself: the pod has waited, and the gang is too large.
    core.add(*gang("earlier", [1] * size, **pool, **team), run=size == 1)
    core.arrivals = small(1, **pool)
    core.add(*endless_search(), run=False)
    core.add(pod("larger-share", 1, nodeName="n0"), run=False)
    core.delete("Pod", "old", run=False)
    while not {"small0", "team/earlier-0"} & core.bound.keys():
        core.step()
    assert core.gave_way
    assert "small0" not in core.bound


def test_a_gang_whose_reservation_a_new_config_has_ended_does_not_give_way(monkeypatch):
    monkeypatch.setattr(giving_way, "FIRST_ALLOWANCE", 1)
    core = Served(*nodes(200, 8), *(pod(f"old{n}", 4, nodeName=f"n{n + 1}") for n in range(200)))
    core.add(*gang("large", [8] * 200, **NOISY))
    core.add(*small(1))
    core.reload({})
    assert "small0" not in core.bound
