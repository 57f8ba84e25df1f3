"""What Volcano's controller, autoscalers and kubelets write and read beside Muster."""

import pytest

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, member_of, nodes, owned_by, pod, pod_group, queue
from tests.support.operators import job_set, role
from tests.support.owned import jobs_of, only


def volcano_controller(core, min_member=1):
    """Give each pod the PodGroup that Volcano's controller would."""
    for each in only("Pod", list(core.objects.values())):
        metadata = each["metadata"]
        owners = {"ownerReferences": metadata.get("ownerReferences")}
        owners = owners if owners["ownerReferences"] else owned_by("Pod", "p", metadata["uid"])
        name = f"podgroup-{owners['ownerReferences'][0]['uid']}"
        if ("PodGroup", name) not in core.objects:
            needs = {"nvidia.com/gpu": min_member}
            core.add(pod_group("volcano", name, min_member, metadata=owners, minResources=needs))
        core.patch("Pod", metadata["name"], {"metadata": member_of("volcano", name)})


def four(**options):
    options = {"scheduler": "volcano", "metadata": owned_by("Job", "j")} | options
    return [pod(f"g-{at}", 1, **options) for at in range(4)]


def job_set_of_four():
    owner = job_set("j", role("w", 4, pod("", 1, scheduler="volcano")))
    return [owner, *jobs_of(owner)]


GANGS = {
    "Muster's keys": gang("g", [1] * 4, scheduler="volcano", metadata=owned_by("Job", "j")),
    "no owner": gang("g", [1] * 4, scheduler="volcano"),
    "a dialect": [pod_group("koordinator", "g", 4), *four(**member_of("koordinator", "g"))],
    "only a size": four(annotations={"muster.dev/min-member": "4"}),
    "an owner": job_set_of_four(),
}


@pytest.mark.parametrize("manifests", GANGS.values(), ids=GANGS)
def test_volcanos_controller_splits_no_gang(manifests):
    core = Core(*nodes(3, 1), *manifests, scheduler_names=["volcano"], gangs_from_owners=True)
    volcano_controller(core)
    assert core.bound == {}
    core.restart()
    assert core.bound == {}
    core.add(nodes(4, 1)[3])
    assert len(core.bound) == 4


@pytest.mark.parametrize("name", ["Muster's keys", "an owner"])
def test_a_gang_that_is_patched_while_it_is_bound_stays_one(name):
    core = Core(*nodes(4, 1), scheduler_names=["volcano"], gangs_from_owners=True)
    core.answers = False
    core.add(*GANGS[name])
    volcano_controller(core)
    for effect in core.unanswered:
        core.answer(effect)
    assert len(core.bound) == 4
    core.answers = True
    core.add(pod("urgent", 1, scheduler="volcano", priority=10))
    assert len(core.released) == 4


@pytest.mark.parametrize(("min_member", "bound"), [(1, 3), (4, 0)])
def test_a_generated_pod_group_holds_for_pods_with_no_other_gang(min_member, bound):
    core = Core(*four(), scheduler_names=["volcano"], gangs_from_owners=True)
    volcano_controller(core, min_member)
    core.add(*nodes(3, 1))
    assert len(core.bound) == bound


def test_karpenter_is_told_to_leave_gangs_alone_unless_their_author_says_otherwise():
    key = "karpenter.sh/do-not-disrupt"
    pods = [*gang("g", [1]), *gang("own", [1], annotations={key: "30m"}), pod("plain", 1)]
    core = Core(*nodes(1, 3), *pods)
    told = {n: core.objects["Pod", n]["metadata"]["annotations"].get(key) for n in core.bound}
    assert told == {"g-0": "true", "own-0": "30m", "plain": None}


PREEMPTABLE = "volcano.sh/preemptable"


@pytest.mark.parametrize(
    ("annotation", "label", "on_group", "spared"),
    [
        ("false", None, None, True),
        (None, "0", None, True),
        ("perhaps", None, None, True),
        (None, None, "False", True),
        ("false", None, "true", True),
        ("T", "false", None, False),
        (None, None, None, False),
    ],
)
def test_volcanos_preemptable_spares_a_pod(annotation, label, on_group, spared):
    own, labels, groups = ({PREEMPTABLE: e} if e else {} for e in (annotation, label, on_group))
    old = pod("old", 1, labels=labels, annotations=own | member_of("volcano", "g")["annotations"])
    core = Core(*nodes(1, 1), pod_group("volcano", "g", 1, annotations=groups), old)
    core.add(pod("urgent", 1, priority=10))
    assert [*core.bound] == ["old" if spared else "urgent"]


def test_a_pod_that_volcano_would_spare_cannot_borrow():
    labels = {"muster.dev/queue": "team", PREEMPTABLE: "false"}
    core = Core(*nodes(1, 2), queue("team", guarantee=1), pod("p", 2, labels=labels))
    assert core.cause("p").reason is Reason.WAITING_FOR_QUOTA


@pytest.mark.parametrize(
    ("reason", "message", "avoided"),
    [
        ("Evicted", "Pod was rejected: The node had condition: [DiskPressure].", True),
        ("SysctlForbidden", 'Pod was rejected: forbidden sysctl: "kernel.msgmax"', True),
        ("OfALaterRelease", "Pod was rejected: for a new reason", True),
        ("Evicted", "The node was low on resource: memory.", False),
    ],
)
def test_a_replacement_avoids_the_node_of_any_rejection(reason, message, avoided):
    core = Core(*nodes(3, 1), *gang("g", [1, 1]))
    core.patch("Pod", "g-1", {"status": {"phase": "Failed", "reason": reason, "message": message}})
    core.add(*gang("g", [1], quorum=2, first=2))
    assert core.bound["g-2"] == ("n3" if avoided else "n2")


@pytest.mark.parametrize(
    ("asked", "granted", "applied", "infeasible", "counted"),
    [
        (2, 2, 8, False, 8),
        (2, 8, 2, False, 8),
        (64, 8, 8, True, 8),
        (12, 8, 8, False, 12),
        (2, 2, 2, False, 2),
    ],
)
def test_a_pod_level_resize_counts_as_for_the_kubelet(asked, granted, applied, infeasible, counted):
    resized = pod("p", nodeName="n1", resources={"requests": {"cpu": asked}})
    resized["status"] = {
        "allocatedResources": {"cpu": granted},
        "resources": {"requests": {"cpu": applied}},
        "conditions": [{"type": "PodResizePending", "reason": "Infeasible"}] * infeasible,
    }
    (row,) = Core(*nodes(1, 0), resized).state.views.rows
    assert row.requested["cpu"] == counted * 1000


RESTARTS_ALL = {"name": "c", "restartPolicyRules": [{"action": "RestartAllContainers"}]}
FEATURES = {
    "RestartAllContainersOnContainerExits": {"initContainers": [RESTARTS_ALL]},
    "UserNamespacesHostNetworkSupport": {"hostNetwork": True, "hostUsers": False},
    "VolumeBindMountOptions": {
        "containers": [{"name": "c", "volumeMounts": [{"bindMountOptions": ["noexec"]}]}]
    },
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_pod_waits_for_a_node_that_declares_its_feature(feature):
    core = Core(*nodes(2, 0), pod("p", **FEATURES[feature]), pod("plain", hostNetwork=True))
    core.patch("Node", "n1", {"status": {"declaredFeatures": [*FEATURES.keys() - {feature}]}})
    assert [*core.bound] == ["plain"]
    assert f"2 node(s) didn't declare the feature {feature}" in core.cause("p").message
    core.patch("Node", "n2", {"status": {"declaredFeatures": [feature]}})
    assert core.bound["p"] == "n2"


def test_only_a_whole_plan_nominates_its_nodes():
    def planned():
        views = core.state.views
        return sorted(views.planned_node(each) for each in views.pods.values())

    core = Core(*nodes(1, 1), *gang("g", [1, 1], settings={"mode": "NonStrict"}))
    assert (len(list(core.state.views.holds())), planned()) == (1, ["", ""])
    core.answers = False
    core.add(nodes(2, 1)[1])
    assert planned() == ["n1", "n2"]
