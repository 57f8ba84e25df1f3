"""No lane blocks another: faults in binds, deletes and status writes cost only their namespace."""

import math

import msgspec
import pytest

from muster.kube import writes
from muster.kube.client import ApiError
from muster.kube.wire.pods import read_pod
from muster.runtime import binder
from tests.support.manifests import node, nodes, pod
from tests.support.outcomes import bound, events, waiting
from tests.support.proxy import answer, hang, lose_answer
from tests.support.waiting import eventually

POLICIES = "admissionregistration.k8s.io/v1"
URGENT = {
    "apiVersion": "scheduling.k8s.io/v1",
    "kind": "PriorityClass",
    "metadata": {"name": "urgent"},
    "value": 1000,
}


def never_answered(proxy, when):
    """Hang these calls, and return a check that Muster has not given up on any of them yet."""
    calls = []

    async def fault(call):
        calls.append(call)
        await hang(call)

    rule = proxy.inject(fault, when=when)
    return rule, lambda: all(call.request.transport for call in calls)


async def fill_namespaces(cluster, count, pods, gpus):
    for name in (f"{cluster.namespace}-stuck{number}" for number in range(count)):
        await cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        where = {"namespace": name}
        await cluster.create_all(pod(f"p{n}", gpus, metadata=where) for n in range(pods))


async def conditions(cluster, name):
    status = (await cluster.get("Pod", name))["status"]
    return {each["type"] for each in status.get("conditions", ())}


@pytest.fixture
async def deletes_forbidden(cluster):
    """An admission policy that protects the pods labelled `keep`."""
    common = {"apiVersion": POLICIES, "metadata": {"name": cluster.namespace}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"]}
    policy = {
        "matchConstraints": {
            "resourceRules": [rule | {"resources": ["pods"]}],
            "objectSelector": {"matchLabels": {"keep": "yes"}},
        },
        "validations": [{"expression": "false", "message": "this pod is protected"}],
    }
    binding = {"policyName": cluster.namespace, "validationActions": ["Deny"]}
    await cluster.create(common | {"kind": "ValidatingAdmissionPolicy", "spec": policy})
    await cluster.create(common | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding})
    await cluster.create(pod("canary", labels={"keep": "yes"}, scheduler="nobody"))

    async def refuses():
        try:
            await cluster.call("DELETE", await cluster.path("Pod", "canary"), {"dryRun": ["All"]})
        except ApiError:
            return True
        return False

    async def allows():
        return not await refuses()

    await eventually(refuses)
    yield
    await cluster.delete(f"{POLICIES}/ValidatingAdmissionPolicyBinding", cluster.namespace)
    await eventually(allows)


@pytest.mark.parametrize(("namespaces", "pods"), [(1, 200), (4, 72)])
async def test_a_pod_binds_while_other_namespaces_binds_hang(cluster, proxy, namespaces, pods):
    rule, still_hang = never_answered(
        proxy, lambda call: "-stuck" in call.path and call.path.endswith("/binding")
    )
    await cluster.create_all(nodes(3, 8))
    await fill_namespaces(cluster, namespaces, pods, gpus=0)
    await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    hanging = binder.WIDTH * namespaces
    await eventually(lambda: rule.hits >= hanging)

    await cluster.create_all([pod("fits", 1), pod("huge", 9)])
    await bound(cluster, "fits")
    await waiting(cluster, "huge", "Unschedulable")
    assert still_hang()
    assert rule.hits == hanging


async def test_a_pod_gets_its_reason_while_other_namespaces_status_writes_hang(cluster, proxy):
    rule, still_hang = never_answered(proxy, lambda call: "-stuck" in call.path)
    await cluster.create(node("n1"))
    await fill_namespaces(cluster, 3, 10, gpus=9)
    await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    await eventually(lambda: rule.hits >= 12)

    await cluster.create(pod("huge", 9))
    await waiting(cluster, "huge", "Unschedulable")
    await events(cluster, "huge", "FailedScheduling")
    assert still_hang()


@pytest.mark.usefixtures("deletes_forbidden")
async def test_refused_deletes_are_explained_and_hold_up_no_status(cluster):
    victims = [f"low{number}" for number in range(4)]
    await cluster.create_all([URGENT, node("n1", gpus=4)])
    await cluster.create_all(pod(name, 1, labels={"keep": "yes"}) for name in victims)
    service = await cluster.start_muster()
    await bound(cluster, *victims)
    await cluster.create(pod("high", 4, priorityClassName="urgent"))
    await eventually(lambda: "this pod is protected" in service.log)

    await cluster.create(pod("huge", 9))
    await waiting(cluster, "huge", "Unschedulable")
    warning, *_ = await events(cluster, "low0", "FailedDelete")
    assert (warning["type"], "this pod is protected" in warning["message"]) == ("Warning", True)
    for name in victims:
        assert await conditions(cluster, name) == {"PodScheduled"}


@pytest.mark.parametrize(
    ("fault", "times"),
    [(answer(500, "failed calling webhook"), 1), (lose_answer, math.inf)],
    ids=["one failure", "lost replies"],
)
async def test_a_victim_whose_first_delete_is_unconfirmed_still_goes_with_its_condition(
    cluster, proxy, fault, times
):
    proxy.inject(fault, when=lambda call: call.method == "DELETE", times=times)
    await cluster.create_all([URGENT, node("n1", gpus=1), pod("low", 1)])
    await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    await bound(cluster, "low")
    await cluster.create(pod("high", 1, priorityClassName="urgent"))

    await events(cluster, "low", "Preempted")
    assert "deletionTimestamp" in (await cluster.get("Pod", "low"))["metadata"]
    assert "DisruptionTarget" in await conditions(cluster, "low")


async def test_annotations_reach_a_pod_through_its_status_but_not_a_recreated_one(cluster):
    created = await cluster.create(pod("p", annotations={"theirs": "1"}))
    first = read_pod(msgspec.json.encode(created))
    await writes.annotate(cluster.client, first, {"ours": "2"})
    metadata = (await cluster.get("Pod", "p"))["metadata"]
    assert metadata["annotations"] == {"theirs": "1", "ours": "2"}

    await cluster.force_delete("Pod", "p")
    await cluster.create(pod("p"))
    with pytest.raises(ApiError) as refusal:
        await writes.annotate(cluster.client, first, {"ours": "3"})
    assert refusal.value.lasting
    assert "annotations" not in (await cluster.get("Pod", "p"))["metadata"]
