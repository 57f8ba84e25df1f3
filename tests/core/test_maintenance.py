"""Maintenance windows. Times are in hours from the start of a test."""

from random import Random

import msgspec
import pytest

from muster.framework import HoldKind
from muster.framework.config import Config
from muster.model.causes import Reason
from muster.model.errors import InputError
from muster.model.wire import timestamp
from muster.state.effects import BindPod, WarnNode
from tests.support.core import Core
from tests.support.manifests import gang, node, owned_by, pod, queue
from tests.support.replicas import Replacing, replica
from tests.support.sharing import HIGH, on, outcome, work
from tests.support.storage import claim, storage_class, using

HOUR = 3600
START = Core().now
KEY = "muster.dev/maintenance"


def at(hours):
    return timestamp(START + hours * HOUR)


def annotation(*intervals):
    text = ", ".join(f"{at(start)}/{at(end)}" for start, end in intervals)
    return {"metadata": {"annotations": {KEY: text}}}


def out(name, *intervals, gpus=8):
    manifest = node(name, gpus=gpus)
    manifest["metadata"] |= annotation(*intervals)["metadata"]
    return manifest


def lasting(runtime):
    return {"annotations": {"muster.dev/max-runtime": runtime}}


def firmware(start=2, end=3, **fields):
    return {"name": "firmware", "from": at(start), "to": at(end), "nodeSelector": {}} | fields


def windows(*stated, **more):
    return {"maintenance": {"windows": list(stated), **more}}


def reserved(core):
    return sorted(e.node for e in core.state.views.holds() if e.kind is HoldKind.RESERVATION)


@pytest.mark.parametrize(
    ("interval", "options", "words"),
    [
        ((2, 3), lasting("2h"), None),
        ((2, 3), {"activeDeadlineSeconds": 60}, None),
        ((2, 3), lasting("2h1s"), "its declared run time would overrun"),
        ((20, 21), lasting("100h"), "its declared run time would overrun"),
        ((4, 5), {}, None),
        ((3.9, 5), {}, "It declares no max-runtime"),
        ((0, 1), lasting("1s"), "Node n1 is in the maintenance window"),
        ((-1, 1), {"tolerations": [{"operator": "Exists"}]}, "Node n1 is in"),
        ((-1, 1), {"metadata": owned_by("DaemonSet", "driver")}, None),
        ((-2, 0), {}, None),
    ],
)
def test_work_that_would_overrun_waits_until_the_window_ends(interval, options, words):
    core = Core(out("n1", interval), pod("p", 1, **options))
    if words:
        cause = core.cause("p")
        assert cause.reason is Reason.UNSCHEDULABLE
        assert words in cause.message
        assert f"to {at(interval[1])}." in cause.message
        core.wait(interval[1] * HOUR - 1)
        core.restart()
        assert core.bound == {}
        core.wait(1)
    assert core.bound == {"p": "n1"}


@pytest.mark.parametrize("change", [annotation(), annotation((9, 10)), annotation((-2, -1))])
def test_a_window_that_is_removed_or_moved_wakes_work(change):
    core = Core(out("n1", (1, 2)), *gang("g", [4, 4]))
    assert "never" not in core.cause("g-0").message
    core.patch("Node", "n1", change)
    assert outcome(core) == ("", "g-0 g-1")


def test_work_fits_between_windows_only_if_it_is_short_enough():
    core = Core(
        out("n1", (3, 4), (0, 1)), pod("long", 1, **lasting("3h")), pod("short", 1, **lasting("2h"))
    )
    core.wait(HOUR)
    assert outcome(core) == ("", "short")
    core.wait(3 * HOUR)
    assert outcome(core) == ("", "long short")


def test_pods_that_were_refused_alike_part_ways_as_time_passes():
    core = Core(out("n1", (3, 4)), pod("old", 8, **lasting("2h")), config={"actions": "allocate"})
    core.add_in_turn(pod("long", 8, **lasting("110m")), pod("short", 8, **lasting("70m")))
    core.wait(1.5 * HOUR)
    core.delete("Pod", "old")
    assert outcome(core) == ("", "short")


@pytest.mark.parametrize(
    ("selector", "reason"),
    [
        ({"pool": "a"}, Reason.WAITING_FOR_MAINTENANCE),
        ({"matchExpressions": [{"key": "pool", "operator": "Exists"}]}, "WaitingForMaintenance"),
        ({"matchLabels": {"kubernetes.io/hostname": "n1"}}, Reason.UNSCHEDULABLE),
    ],
)
def test_a_window_of_the_config_holds_under_any_tiers_and_buys_no_useless_node(selector, reason):
    config = windows(firmware(nodeSelector=selector), leadTime="3h") | {"tiers": []}
    core = Core(node("n1", labels={"pool": "a"}), node("cpu", gpus=0), pod("p", 1), config=config)
    assert core.cause("p").reason == reason
    assert f"window 'firmware' from {at(2)} to {at(3)}" in core.cause("p").message
    core.add(node("n2"))
    assert core.bound == {"p": "n2"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (windows(firmware(3, 2)), "window 'firmware': its end .* is not after"),
        (windows(firmware(to="2030-01-01T00:00")), "window 'firmware': .* not a time with a zone"),
        (windows(firmware(nodes={})), "window 'firmware': .* unknown field `nodes`"),
        (windows({"name": "x", "from": at(1), "to": at(2)}), "window 'x': .*`nodeSelector`"),
        (windows(firmware(), {}), "window 2: .*`name`"),
        (windows(firmware(), firmware()), "window 'firmware': another window"),
        (
            windows(firmware(nodeSelector={"matchExpressions": [{"key": "a", "operator": "In"}]})),
            "window 'firmware': In on 'a' needs values",
        ),
        (windows(leadTime="1d"), "leadTime`: '1d' is not a duration"),
    ],
)
def test_a_bad_window_of_the_config_is_refused_by_name(config, words):
    with pytest.raises(InputError, match=words):
        Config.parse(config)


def test_windows_are_published_only_where_there_are_any():
    assert "maintenance" not in msgspec.to_builtins(Config.parse({}))
    config = Config.parse(windows(firmware()))
    assert Config.parse(msgspec.to_builtins(config)) == config


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tomorrow", "'tomorrow' is not of the form FROM/TO"),
        (f"{at(1)}/2h", "'2h' is not a time with a zone"),
        (f"{at(1)}/{at(2)},{at(9)}/{at(8)}", "is not after its start"),
        (f"0001-01-01T00:00:00+05:00/{at(1)}", "is not a time"),
    ],
)
def test_a_malformed_annotation_closes_only_its_node_and_says_why(text, words):
    core = Core(node("n1"), node("n2"), pod("runs", 1, **on("n1")))
    core.patch("Node", "n1", {"metadata": {"annotations": {KEY: text}}})
    core.add(pod("other", 1), pod("stuck", 1, **on("n1")))
    (warning,) = core.emitted(WarnNode)
    assert (warning.name, warning.reason) == ("n1", "InvalidMaintenanceWindow")
    assert words in warning.message
    assert words in core.cause("stuck").message
    assert core.bound == {"runs": "n1", "other": "n2"}
    core.patch("Node", "n1", annotation())
    assert outcome(core) == ("", "other runs stuck")


@pytest.mark.parametrize("taker", [{"team": "a"}, {"team": "b", "priority": HIGH}])
@pytest.mark.parametrize(
    ("runtime", "grace", "victim"), [("3h", 30, "big"), ("1h", 30, "small"), ("1h", 3600, "big")]
)
def test_victims_go_only_where_the_evictor_could_still_run_once_they_have_left(
    taker, runtime, grace, victim
):
    small = work("small", "b", 4, terminationGracePeriodSeconds=grace, **on("n1"))
    small["spec"]["activeDeadlineSeconds"] = HOUR
    core = Core(out("n1", (2, 3), gpus=4), node("n2"), queue("a", guarantee=4), queue("b"))
    core.add(small, work("big", "b", 8, **on("n2")))
    core.wait(10)
    core.add(work("new", gpus=4, settings={"max-runtime": runtime}, **taker))
    assert core.released == [victim]
    assert "new" in core.bound


def test_nothing_is_moved_onto_a_node_on_which_it_would_overrun():
    def moved(runtime):
        running = replica("a-0", 4, "n1", **lasting(runtime)), pod("b", 4, nodeName="n2")
        core = Replacing(node("n1"), out("n2", (5, 6)), *running)
        core.add(pod("whole", 8))
        return core.released

    assert (moved("4h"), moved("6h")) == (["a-0"], [])


def test_a_reservation_is_made_and_kept_only_where_its_gang_could_start_in_time():
    core = Core(out("n1", (4, 5)), node("n2"), config=windows(leadTime="0s"))
    core.add(pod("a", 4, **on("n1"), **lasting("2h")), pod("b", 4, **on("n2"), **lasting("3h")))
    core.add(pod("long", 8, **lasting("3h")))
    assert reserved(core) == ["n2"]
    core.delete("Pod", "long", "a")
    core.add(pod("open-ended", 4, **on("n1")), pod("short", 8, **on("n1"), **lasting("230m")))
    core.add(pod("filler", 4, **on("n1"), **lasting("1h")))
    assert reserved(core) == ["n1"]
    core.wait(601)
    assert reserved(core) == []
    assert "filler" in core.bound


@pytest.mark.parametrize(("spare", "place"), [([], "n1"), ([node("n2", gpus=16)], "n2")])
def test_a_running_gangs_replacement_may_overrun_as_a_last_resort(spare, place):
    settings = {"repair-timeout": "1m"}
    core = Core(out("n1", (5, 6)), *gang("g", [4, 4], settings=settings))
    core.add(*spare)
    core.wait(4 * HOUR)
    core.delete("Pod", "g-1")
    core.add(*gang("g", [4], quorum=2, first=2, settings=settings))
    core.wait(3 * HOUR)
    assert (core.bound, core.released) == ({"g-0": "n1", "g-2": place}, [])


def test_a_plan_that_has_waited_until_it_would_overrun_is_given_up():
    core = Core(out("n1", (1, 2)), pod("old", 8, **lasting("10m")))
    core.terminate("old", 600)
    core.add(pod("new", 8, priority=HIGH, **lasting("49m")))
    assert core.cause("new").reason is Reason.WAITING_FOR_VICTIMS
    core.now += 700  # The scheduler was starved, and so has met no deadline.
    core.delete("Pod", "old")
    assert core.bound == {}
    assert "would overrun" in core.cause("new").message


def test_a_plan_whose_volume_comes_too_late_is_given_up():
    core = Core(out("n1", (1, 2)), storage_class(), claim("data"))
    core.add(pod("p", 1, volumes=using("data"), **lasting("55m")))
    assert core.cause("p").reason is Reason.WAITING_FOR_VOLUMES
    core.wait(310)
    assert "would overrun" in core.cause("p").message
    assert core.state.views.holds() == []


@pytest.mark.parametrize("seed", range(6))
def test_in_a_busy_cluster_no_bind_overruns_and_no_wake_up_is_missed(seed):
    random, names = Random(seed), ["n1", "n2", "n3"]
    stated = dict.fromkeys(names, (-2, -1))
    teams = queue("a", guarantee=8), queue("b", guarantee=8)
    core = Core(*map(node, names), *teams, config=windows(leadTime="30m"))
    seconds, perform = {}, core._perform

    def checked(effect):
        if isinstance(effect, BindPod):
            start, end = (START + hours * HOUR for hours in stated[effect.node])
            assert core.now >= end or core.now + seconds[effect.pod.name] <= start
        perform(effect)

    core._perform = checked
    for number in range(40):
        choice, hours = random.random(), (core.now - START) / HOUR
        if choice < 0.2:
            name, start = random.choice(names), hours + random.choice([0, 0.5, 1, 2])
            stated[name] = start, start + random.choice([0.5, 1])
            core.patch("Node", name, annotation(stated[name]))
        elif choice < 0.35 and core.bound:
            core.delete("Pod", random.choice(sorted(core.bound)))
        else:
            minutes = random.choice([0, 15, 45, 59, 100])
            seconds[name := f"p{number}"] = 60 * (minutes or 30)
            settings = {"max-runtime": f"{minutes}m"} if minutes else {}
            size, priority = random.choice([1, 4, 8]), random.choice([0, HIGH])
            core.add(work(name, random.choice("ab"), size, settings=settings, priority=priority))
        core.wait(random.choice([0, 900]))
        assert core.missed_wake_ups() == []
