"""The checker on histories made by hand: it sees each breach, and lets the exceptions pass."""

import copy
import json
import subprocess
import sys

import pytest

from muster.sandbox.devices import claiming, gpu_slice
from tests.chaos.checker import CARD_GB, MUSTERS_GRACE, Checker
from tests.support.manifests import gang, node, owned_by, queue, slice_of, sliced_node

SECOND = "2030-01-01T00:00:{:02}.000000Z"
START = 1893456000


class Story:
    def __init__(self):
        self.checker, self._pods, self._epoch = Checker(), {}, -1
        cluster = [
            node("n1", gpus=4, labels={"pool": "a"}),
            sliced_node("s1", gb=CARD_GB),
            node("d1", gpus=0),
            gpu_slice("d1", 2),
            queue("all", limit=4),
            queue("team", parent="all"),
            queue("open"),
            queue("fair", reclaim="FairShare"),
        ]
        self.checker.read(("ADDED", each) for each in cluster)
        self.hand_over("first")

    def hand_over(self, holder):
        self._epoch += 1
        spec = {
            "holderIdentity": holder,
            "leaseTransitions": self._epoch,
            "acquireTime": SECOND.format(10 * self._epoch),
        }
        self.checker.read([("MODIFIED", {"kind": "Lease", "metadata": {"name": ""}, "spec": spec})])

    def submit(self, name, gpus, team="open", gb=0, claimed=0, **options):
        labels = {"job": name, "muster.dev/queue": team}
        requests = {"cpu": 1, **(slice_of(gb) if gb else {})}
        for each in gang(name, gpus, labels=labels, requests=requests, **options):
            each["metadata"]["uid"], each["status"] = each["metadata"]["name"], {"phase": "Pending"}
            if claimed:
                each |= claiming(each, f"gpus-{claimed}")
                made = {"name": "gpu", "resourceClaimName": f"{each['metadata']['name']}-gpu"}
                each["status"]["resourceClaimStatuses"] = [made]
            self._pods[each["metadata"]["name"]] = each
            self._tell(each)

    def bind(self, *names, to="n1", epoch=None):
        for each in map(self._pods.get, names):
            record = {"epoch": self._epoch if epoch is None else epoch}
            each["metadata"]["annotations"] = each["metadata"]["annotations"] | {
                "muster.dev/placement": json.dumps(record),
                "muster.dev/gpu": "0" if to == "s1" else "",
            }
            each["spec"]["nodeName"] = to
            self._tell(each)

    def allocate(self, name, *devices, pool="d1", reserved=True):
        """With no devices, it clears the pod's claim."""
        results = [{"pool": pool, "device": f"gpu-{each}"} for each in devices]
        status = {"allocation": {"devices": {"results": results}}}
        status["reservedFor"] = [{"uid": name}] * bool(reserved and devices)
        metadata = {"name": f"{name}-gpu", "ownerReferences": [{"uid": name}]}
        self._tell({"kind": "ResourceClaim", "metadata": metadata, "status": status})

    def nominate(self, name):
        self._pods[name]["status"]["nominatedNodeName"] = "n1"
        self._tell(self._pods[name])

    def delete(self, name, reason=None, message=""):
        """With a reason, as Muster does it."""
        each = self._pods.pop(name)
        each["status"]["conditions"] = [
            {"type": "DisruptionTarget", "reason": reason, "message": message}
        ]
        each["metadata"]["deletionGracePeriodSeconds"] = MUSTERS_GRACE if reason else 0
        self._tell(each, "DELETED")

    def _tell(self, manifest, change="MODIFIED"):
        self.checker.read([(change, copy.deepcopy(manifest))])

    @property
    def wrong(self):
        return self.checker.violations + self.checker.unsettled()


@pytest.fixture
def story():
    return Story()


def test_it_shares_no_code_with_muster():
    check = "import sys, tests.chaos.checker, tests.chaos.history; print('muster' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


@pytest.mark.parametrize(
    ("first", "second", "place"),
    [
        ((3, "open", 0, "n1"), (2, "open", 0, "n1"), "node n1 gpus over by 1"),
        ((0, "open", 40, "s1"), (0, "open", 50, "s1"), "card s1/0 over by 10"),
        ((0, "open", 10, "s1"), (1, "open", 0, "s1"), "card s1/0 over by 10"),
        ((4, "team", 0, "n1"), (0, "all", 20, "s1"), "queue all nvidia.com/gpu over by 0.25"),
    ],
)
def test_an_overfull_place_counts_even_if_it_passes(story, first, second, place):
    for name, (gpus, team, gb, to) in (("a", first), ("b", second)):
        story.submit(name, [gpus], team, gb)
        story.bind(f"{name}-0", to=to)
    story.delete("a-0")
    assert story.wrong == [f"room: b-0 put {place}"]


def test_a_late_bind_may_overfill_until_it_is_repaired(story):
    story.submit("late", [2, 2])
    story.submit("rival", [1])
    story.hand_over("second")
    story.bind("rival-0")
    story.bind("late-0", "late-1", epoch=0)
    assert story.wrong == ["room: node n1 gpus is left over by 1"]
    story.delete("late-0", "GangReleased")
    story.delete("late-1", "GangReleased")
    assert story.wrong == []
    story.delete("rival-0", "GangReleased")
    assert story.wrong == ["gang: rival had started, and lost rival-0 to Muster"]


def test_a_gang_that_never_started_must_be_finished_or_released(story):
    story.submit("g", [3, 3])
    story.bind("g-0")
    story.hand_over("second")
    assert (story.wrong, story.checker.hopeless()) == (["gang: g is left partly bound"], [])
    story.delete("g-0", "GangReleased")
    assert story.wrong == []
    assert [each.name for each in story.checker.hopeless()] == ["g-1"]


def test_a_new_leader_cannot_know_of_a_member_that_was_deleted_unbound(story):
    story.submit("g", [1, 1])
    story.bind("g-0")
    story.delete("g-1")
    assert story.wrong == ["gang: g is left partly bound"]
    story.hand_over("second")
    assert story.wrong == []


@pytest.mark.parametrize(
    ("settings", "damaged", "allowed"),
    [
        ({}, True, False),
        ({"repair-timeout": "1s"}, False, False),
        ({"repair-timeout": "1s"}, True, True),
    ],
)
def test_only_its_own_repair_timeout_releases_a_damaged_gang(story, settings, damaged, allowed):
    story.submit("g", [1, 1], settings=settings)
    story.bind("g-0", "g-1")
    if damaged:
        story.delete("g-1")
    story.delete("g-0", "GangReleased")
    assert story.wrong == ([] if allowed else ["gang: g had started, and lost g-0 to Muster"])


@pytest.mark.parametrize(("priority", "breaches"), [(10, 0), (0, 1)])
def test_a_preemption_needs_a_claimant(story, priority, breaches):
    story.submit("g", [4])
    story.bind("g-0")
    story.submit("claimant", [4], priority=priority)
    story.nominate("claimant-0")
    story.delete("g-0", "PreemptionByScheduler")
    assert len(story.checker.violations) == breaches


@pytest.mark.parametrize(("team", "breaches"), [("fair", 0), ("team", 1)])
def test_a_queue_with_no_guarantee_reclaims_only_by_fair_share(story, team, breaches):
    story.submit("g", [4])
    story.bind("g-0")
    story.submit("claimant", [1], team)
    story.nominate("claimant-0")
    story.delete("g-0", "PreemptionByScheduler")
    assert len(story.checker.violations) == breaches


@pytest.mark.parametrize(
    ("owner", "whom", "wrong"),
    [
        (owned_by("ReplicaSet", "g"), "large", []),
        ({}, "large", ["move: g-0 has no owner to replace it"]),
        (owned_by("ReplicaSet", "g"), "other", ["move: other was never given the room of g-0"]),
    ],
)
def test_a_move_needs_an_owner_and_a_gang_that_gets_the_room(story, owner, whom, wrong):
    story.submit("g", [2], metadata=owner)
    story.bind("g-0")
    story.submit("large", [4])
    story.nominate("large-0")
    story.delete("g-0", "PreemptionByScheduler", f"Muster moved it to make room for gang a/{whom}.")
    assert story.checker.violations == wrong


@pytest.mark.parametrize(
    ("verb", "team", "moves", "breaches"),
    [("moved", "open", 1, 0), ("moved", "fair", 1, 1), ("evicted", "open", 0, 1)],
)
def test_a_move_for_another_namespace_names_only_a_queue(story, verb, team, moves, breaches):
    story.submit("g", [2], metadata=owned_by("ReplicaSet", "g"))
    story.bind("g-0")
    story.submit("large", [4])
    story.nominate("large-0")
    message = f"Muster {verb} it to make room for a gang of the queue {team}."
    story.delete("g-0", "PreemptionByScheduler", message)
    assert (story.checker.seen["moves"], len(story.checker.violations)) == (moves, breaches)


@pytest.mark.parametrize(
    ("kind", "word"), [("Namespace", "namespace"), ("ResourceClaim", "claim"), ("Pod", "pod")]
)
def test_no_name_comes_twice(story, kind, word):
    for change, uid in (("ADDED", "1"), ("DELETED", "1"), ("ADDED", "2"), ("MODIFIED", "2")):
        metadata, spec = {"name": "x", "uid": uid}, {"schedulerName": "other"}
        story.checker.read([(change, {"kind": kind, "metadata": metadata, "spec": spec})])
    assert story.wrong == [f"names: a second {word} is called x"]


def test_no_gang_has_the_name_of_an_earlier_one(story):
    story.submit("g", [1])
    story.delete("g-0")
    story.submit("g", [1], first=1, metadata={"namespace": "other"})
    assert story.checker.violations == ["names: a second gang is called g"]


def test_a_request_counts_by_who_held_the_lease_when_it_began(story):
    story.hand_over("second")
    times = {"early": -1, "in time": 9, "deposed": 11}
    story.checker.read_requests((START + at, "first", what) for what, at in times.items())
    assert story.wrong == [
        "lease: first began early without the Lease",
        "lease: first began deposed without the Lease",
    ]


@pytest.mark.parametrize(
    ("gpus", "options", "fits"),
    [
        ([1, 1], {}, True),
        ([1, 1], {"nodeSelector": {"pool": "b"}}, False),
        ([2, 2], {}, False),
        ([1], {"quorum": 2}, False),
        ([0], {"gb": 40, "team": "team"}, True),
        ([0], {"gb": 40}, False),
        ([0, 0], {"gb": 40, "team": "team"}, False),
        ([1], {"team": "team"}, True),
        ([1, 1], {"team": "team"}, False),
        ([0, 0], {"claimed": 1}, True),
        ([0, 0], {"claimed": 2}, False),
        ([0], {"claimed": 2, "team": "team"}, False),
    ],
)
def test_what_fits_must_not_wait(story, gpus, options, fits):
    story.submit("whole", [2], "team")
    story.bind("whole-0")
    story.submit("slice", [0], "team", gb=40)
    story.bind("slice-0", to="s1")
    story.submit("g", gpus, **options)
    assert story.wrong == (["placed: g fits, but waits"] if fits else [])


@pytest.mark.parametrize(
    ("cleared", "wrong"),
    [(True, []), (False, ["devices: d1/gpu-0 is in both a-0-gpu and b-0-gpu"])],
)
def test_a_device_is_in_two_claims_until_the_first_is_cleared(story, cleared, wrong):
    for name in "ab":
        story.submit(name, [0], claimed=1)
    story.allocate("a-0", 0)
    story.delete("a-0")
    if cleared:
        story.allocate("a-0")
    story.allocate("b-0", 0)
    story.bind("b-0", to="d1")
    story.allocate("a-0")
    assert story.wrong == wrong


@pytest.mark.parametrize(
    ("devices", "options"),
    [((), {}), ((0,), {}), ((0, 1), {"reserved": False}), ((0, 1), {"pool": "d2"})],
)
def test_a_pod_is_bound_only_with_all_of_its_devices(story, devices, options):
    story.submit("g", [0], claimed=2)
    story.allocate("g-0", *devices, **options)
    story.bind("g-0", to="d1")
    story.allocate("g-0", 0, 1)
    assert story.wrong == ["devices: g-0 was bound before its claim was reserved"]


def test_no_member_is_bound_before_its_gang_has_its_claims(story):
    story.submit("g", [0, 0], claimed=1)
    for at in range(2):
        story.allocate(f"g-{at}", at)
        story.bind(f"g-{at}", to="d1")
    assert story.wrong == ["devices: g-0 was bound before its gang had its claims"]


def test_a_running_pod_keeps_its_devices(story):
    story.submit("g", [0], claimed=1)
    story.allocate("g-0", 0)
    story.bind("g-0", to="d1")
    story.allocate("g-0")
    assert story.checker.violations == ["devices: g-0 lost its devices while it ran"]


def test_a_late_bind_may_lack_its_devices_until_it_is_repaired(story):
    story.submit("g", [0], claimed=1)
    story.hand_over("second")
    story.bind("g-0", to="d1", epoch=0)
    assert story.wrong == ["devices: g-0 is left bound without its devices"]
    story.delete("g-0", "GangReleased")
    assert story.wrong == []


def test_a_pod_that_cannot_start_must_give_up_its_devices(story):
    story.submit("g", [0], quorum=2, claimed=1)
    story.allocate("g-0", 0)
    assert (story.wrong, story.checker.hopeless()) == (["devices: g-0-gpu is left stranded"], [])
    story.allocate("g-0")
    assert (story.wrong, len(story.checker.hopeless())) == ([], 1)
