"""Asking an autoscaler for a waiting gang's nodes as a whole."""

import msgspec
import pytest

from muster.kube import kinds
from muster.kube.wire.pods import read_pod
from muster.kube.wire.provisioning import manifests_for
from muster.model.provisioning import CLASS_NAME, CONSUMES
from muster.state import effects, events
from tests.support.claims import claim, nvidia_classes, sharing
from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod, queue
from tests.support.operators import IN_ORDER, job_set, role
from tests.support.owned import jobs_of

ATOMIC = {"className": "best-effort-atomic-scale-up.autoscaling.x-k8s.io"}
KIND = "ProvisioningRequest"
WAITING = "WaitingForAutoscaler"


class Autoscaled(Core):
    """A core whose requests are stored as the service would store them."""

    def __init__(self, *manifests, allowed=True, **spec):
        self.allowed, self.refusal, self.templates = allowed, None, {}
        default = queue("default", **{"provisioning": ATOMIC} | spec)
        super().__init__(default, *manifests, gangs_from_owners=True)

    def restart(self):
        self._is_new = True
        super().restart()

    def run(self):
        if self._is_new:
            self._is_new = False
            self.state.apply(kinds.PROVISIONING_REQUEST.access(self.allowed), self.now)
        super().run()

    def allow(self, allowed):
        self.allowed = allowed
        self.state.apply(kinds.PROVISIONING_REQUEST.access(allowed), self.now)
        self.run()

    @property
    def requests(self):
        return [name for kind, name in self.objects if kind == KIND]

    @property
    def asked(self):
        """The count and the GPUs of each pod set of the one request."""
        [name] = self.requests
        found = []
        for each in self.objects[KIND, name]["spec"]["podSets"]:
            [container] = self.templates[each["podTemplateRef"]["name"]]["spec"]["containers"]
            gpus = container["resources"]["requests"].get("nvidia.com/gpu", 0)
            found.append((each["count"], int(gpus)))
        return sorted(found)

    def says(self, *types, reason="", message=""):
        said = {"status": "True", "reason": reason, "message": message}
        [name] = self.requests
        self.patch(KIND, name, {"status": {"conditions": [{"type": t, **said} for t in types]}})

    def cites(self, name):
        return self.objects["Pod", name]["metadata"]["annotations"].get(CONSUMES)

    def _perform(self, effect):
        if isinstance(effect, effects.RequestNodes) and self.refusal:
            self.state.apply(events.RequestFailed(effect.purpose, *self.refusal), self.now)
        elif isinstance(effect, effects.RequestNodes):
            assert self.state.wants_request(effect.purpose)
            templates, request = manifests_for(effect, f"muster-{next(self._serial)}")
            self.templates |= {each["metadata"]["name"]: each["template"] for each in templates}
            self.add(request, run=False)
        elif isinstance(effect, effects.CancelRequest):
            self.delete(KIND, effect.request.key.removeprefix("default/"), run=False)
        else:
            super()._perform(effect)


def test_a_gang_asks_for_its_quorum_and_starts_once_the_nodes_have_come():
    core = Autoscaled(*nodes(1, 8), *gang("g", [8, 8, 4, 8], quorum=3))
    [name] = core.requests
    assert core.asked == [(1, 4), (2, 8)]
    assert [core.cites(f"g-{n}") for n in range(4)] == [name, name, name, None]
    assert core.objects["Pod", "g-0"]["metadata"]["annotations"][CLASS_NAME] == ATOMIC["className"]
    assert {core.cause(f"g-{n}").reason for n in range(4)} == {WAITING}
    assert "no autoscaler has accepted" in core.cause("g-0").message
    assert core.tried == ["g"]  # The annotations have not had it planned again.

    reports = len(core.emitted(effects.ReportPod))
    core.says("Accepted")
    assert f"is working on ProvisioningRequest {name}" in core.cause("g-0").message
    assert len(core.emitted(effects.ReportPod)) == reports + 4
    core.add(node("new-1"))
    core.says("Accepted", "Provisioned")
    assert (core.requests, core.bound) == ([name], {})

    core.add(node("new-2"))
    assert (core.requests, len(core.bound)) == ([], 3)
    [spare] = {f"g-{n}" for n in range(4)} - core.bound.keys()  # It is of use by itself.
    assert (core.cause(spare).reason, core.cites(spare)) == ("Unschedulable", None)


@pytest.mark.parametrize(
    ("pods", "options", "reason"),
    [
        (gang("g", [8, 8], quorum=3), {}, "WaitingForMembers"),
        (gang("g", [8, 8]), {"limit": 8}, "WaitingForQuota"),
        (gang("g", [8, 8]), {"provisioning": None}, "Unschedulable"),
        (gang("g", [8, 8]), {"allowed": None}, "Unschedulable"),
        (gang("g", [8, 8]), {"allowed": False}, "Unschedulable"),
        (gang("g", [8, 8], labels={"kueue.x-k8s.io/podset": "main"}), {}, "Unschedulable"),
        (gang("g", [8, 8], annotations={CONSUMES: "mine"}), {}, "Unschedulable"),
        ([pod("g-0", 16)], {}, "Unschedulable"),
        ([*nvidia_classes(), claim("c"), *gang("g", [0, 0], **sharing("c"))], {}, "Unschedulable"),
    ],
)
def test_nothing_is_asked_for(pods, options, reason):
    core = Autoscaled(*nodes(1, 8), *pods, **options)
    assert (core.requests, core.cause("g-0").reason) == ([], reason)
    assert not core.emitted(effects.CiteRequest)


def test_the_gangs_that_ask_stay_within_a_limit_together():
    core = Autoscaled(*gang("a", [8, 8]), *gang("b", [8, 4]), limit=24)
    assert (core.asked, core.cause("b-0").reason) == ([(2, 8)], "WaitingForQuota")
    core.delete("Pod", "a-0", "a-1")
    assert core.asked == [(1, 4), (1, 8)]


def test_a_queue_inherits_the_class_and_its_parameters():
    provisioning = ATOMIC | {"parameters": {"ValidUntilSeconds": "600"}}
    pods = gang("g", [8, 8], settings={"queue": "team"})
    core = Autoscaled(queue("team", parent="default"), *pods, provisioning=provisioning)
    spec = core.objects[KIND, core.requests[0]]["spec"]
    assert (spec["provisioningClassName"], spec["parameters"]) == tuple(provisioning.values())


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("Failed", "has failed (Stockout: none left). Muster asks again after 30 s."),
        ("BookingExpired", "its booking expired"),
        ("CapacityRevoked", "were taken back"),
    ],
)
def test_a_request_that_has_ended_is_replaced_after_a_growing_pause(condition, words):
    core = Autoscaled(*gang("g", [8, 8]))
    for pause in (30, 60):
        before = core.requests
        core.says("Accepted", "Provisioned", condition, reason="Stockout", message="none\nleft")
        cause = core.cause("g-0")
        assert (cause.reason, words.replace("30", str(pause)) in cause.message) == (WAITING, True)
        core.wait(pause - 1)
        assert core.requests == before
        core.wait(1)
        assert [core.cites("g-0")] == core.requests != before


def test_a_request_that_someone_deletes_is_made_again_after_a_pause():
    core = Autoscaled(*gang("g", [8, 8]))
    core.delete(KIND, *core.requests)
    assert (core.requests, "was deleted" in core.cause("g-0").message) == ([], True)
    core.wait(30)
    assert core.asked == [(2, 8)]


@pytest.mark.parametrize(("forbidden", "reason"), [(True, "Unschedulable"), (False, WAITING)])
def test_a_request_that_cannot_be_created(forbidden, reason):
    core = Autoscaled()
    core.refusal = "refused by the server", forbidden
    core.add(*gang("g", [8, 8]))
    cause = core.cause("g-0")
    assert (cause.reason, "refused by the server" in cause.message) == (reason, True)
    core.refusal = None
    core.wait(30)
    assert (core.asked, core.cause("g-0").reason) == ([(2, 8)], WAITING)


def test_the_request_follows_its_gang():
    core = Autoscaled(*gang("g", [8, 8]))
    core.add(*gang("g", [8], first=2, quorum=3))
    assert (core.asked, [core.cites("g-0")]) == ([(3, 8)], core.requests)
    core.delete("Pod", "g-0", "g-1")
    assert (core.requests, core.cause("g-2").reason) == ([], "WaitingForMembers")
    core.add(*gang("g", [8, 8]))
    assert core.asked == [(3, 8)]
    core.delete("Pod", "g-0", "g-1", "g-2")
    assert (core.requests, core.state.views.gangs()) == ([], [])


def test_a_gang_that_gets_room_by_eviction_or_by_waiting_withdraws_its_request():
    core = Autoscaled(*nodes(2, 8), *gang("low", [8, 8]))
    core.add(*gang("g", [8, 8]))
    [name] = core.requests
    core.add(*gang("high", [8, 8], priority=10))
    assert (core.requests, sorted(core.bound)) == ([name], ["high-0", "high-1"])
    core.delete("Pod", "high-0", "high-1")
    assert (core.requests, sorted(core.bound)) == ([], ["g-0", "g-1"])


def test_a_gang_that_has_lost_a_node_asks_only_for_what_it_lacks():
    core = Autoscaled(*nodes(3, 8), *gang("g", [8, 8, 8]))
    core.delete("Node", core.bound["g-2"])
    core.delete("Pod", "g-2")
    core.add(*gang("g", [8], first=3, quorum=3))
    assert core.asked == [(1, 8)]


def test_later_stages_are_asked_for_too_and_stay_booked_until_they_come():
    job = job_set("g", role("workers", 2, pod("", 8)), role("launcher"), **IN_ORDER)
    core = Autoscaled(job, *jobs_of(job, "workers"))
    assert core.asked == [(1, 1), (2, 8)]
    core.says("Provisioned")
    core.add(*nodes(3, 8))
    assert (len(core.bound), len(core.requests)) == (2, 1)
    core.says("Provisioned", "BookingExpired")
    assert core.requests == []


def test_a_new_leader_adopts_requests_and_deletes_those_of_gangs_that_have_gone():
    core = Autoscaled(*gang("a", [8, 8]), *gang("b", [4, 4]))
    kept = core.cites("a-0")
    del core.objects["Pod", "b-0"], core.objects["Pod", "b-1"]
    marks = core.objects[KIND, kept]["metadata"]["annotations"]
    marks |= {key: text.replace(",0]", ",1]") for key, text in marks.items()}  # As its second run.
    core.effects.clear()
    core.restart()
    assert (core.requests, core.cause("a-0").reason) == ([kept], WAITING)
    assert not core.emitted(effects.RequestNodes | effects.CiteRequest)


@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        ("", "", False),
        ('"count":2', '"count":200', False),
        ('\\"scheduler\\":\\"muster\\"', '\\"scheduler\\":\\"other\\"', True),
        ('[\\"default\\"', '[\\"elsewhere\\"', True),
        ('"kind":"Pod"', '"kind":"Workload"', True),
        ('\\"digest', '\\"junk', True),
        ('"podSets":[', '"podSets":[7,', True),
    ],
)
def test_a_copy_never_takes_the_place_of_a_request(old, new, stays):
    core = Autoscaled(*gang("g", [8, 8]))
    [name] = core.requests
    text = msgspec.json.encode(core.objects[KIND, name]).decode()
    assert old in text
    forged = msgspec.json.decode(text.replace(old, new))
    forged["metadata"] |= {"name": "muster-0", "uid": "forged"}
    core.add(forged | {"status": {"conditions": [{"type": "Provisioned", "status": "True"}]}})
    assert (core.requests, core.cites("g-0")) == ([name, "muster-0"][: 1 + stays], name)
    assert "no autoscaler has accepted" in core.cause("g-0").message


def test_pods_wait_as_before_whenever_nothing_can_be_asked_for():
    core = Autoscaled(*gang("g", [8, 8]), allowed=None)
    core.allow(True)
    [name] = core.requests
    core.allow(False)
    assert (core.cites("g-0"), core.cause("g-0").reason) == (None, "Unschedulable")
    core.allow(True)
    assert (core.cites("g-0"), core.requests) == (name, [name])
    core.patch("Queue", "default", {"spec": {"provisioning": None}})
    assert (core.cites("g-0"), core.cause("g-0").reason) == (None, "Unschedulable")
    assert core.requests == []


def test_a_gang_that_goes_while_requests_cannot_be_watched_leaves_none_behind():
    core = Autoscaled(*gang("g", [8, 8]))
    core.allow(False)
    core.delete("Pod", "g-0", "g-1")
    assert core.requests == []


@pytest.mark.parametrize(
    ("differs", "sets"),
    [
        (lambda n: {"labels": {"index": str(n)}}, [(40, 8)]),
        (lambda n: {"requests": {"memory": f"{1024 + n}Mi"}}, [(40, 8)]),
        (lambda n: {"nodeSelector": {"rack": str(n % 2)}}, [(20, 8), (20, 8)]),
        (lambda n: {"nodeSelector": {"rack": str(n)}}, None),
    ],
)
def test_pods_are_grouped_in_at_most_32_sets(differs, sets):
    core = Autoscaled(*(gang("g", [8], first=n, quorum=40, **differs(n))[0] for n in range(40)))
    if sets:
        assert core.asked == sets
    else:
        cause = core.cause("g-0")
        assert (core.requests, cause.reason) == ([], "Unschedulable")
        assert "more than 32 kinds" in cause.message


def test_a_template_has_the_constraints_of_its_pods_and_none_of_their_secrets():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    selector = {"labelSelector": {"matchLabels": {"app": "g"}}, "topologyKey": "zone"}
    zones = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a", "b"]}]}
    pods = gang(
        "g",
        [8, 8],
        requests={"cpu": "1500m", "memory": "1234567"},
        labels={"app": "g"},
        overhead={"cpu": "1"},
        nodeSelector={"pool": "h100"},
        tolerations=[{"key": "gpu", "operator": "Exists"}],
        topologySpreadConstraints=[{"maxSkew": 2, **selector}],
        affinity={
            "nodeAffinity": {required: {"nodeSelectorTerms": [zones]}},
            "podAntiAffinity": {required: [selector]},
        },
    )
    for each in pods:
        ports = [{"containerPort": 80, "hostPort": 8080}]
        each["spec"]["containers"][0] |= {"ports": ports, "env": [{"name": "K", "value": "s3cret"}]}
    core = Autoscaled(*pods)
    [template] = core.templates.values()
    template["metadata"] |= {"name": "made", "namespace": "default"}
    made = msgspec.json.encode(template)
    assert read_pod(made).shape == next(iter(core.state.views.pods.values())).shape
    assert (read_pod(made).labels, b"s3cret" in made) == ({"app": "g"}, False)
