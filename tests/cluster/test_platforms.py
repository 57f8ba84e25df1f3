"""Each platform's values on a real API server, and what `doctor` says when they do not suit it."""

import pytest
import yaml

from muster.cli.doctor.checks import examine
from muster.kube.reading import open_reader
from muster.sandbox.control_plane import control_plane
from muster.sandbox.definitions import minimal_definition
from tests.support.cluster import open_cluster
from tests.support.command import ROOT
from tests.support.dialects import custom
from tests.support.gangs import definition
from tests.support.manifests import member_of, owned_by, pod, slice_of, sliced_node
from tests.support.waiting import eventually, eventually_passes

PAGES = ROOT / "docs" / "install"
CHECKS = {"agent-pods", "drivers", "gpu-operator", "autoscaler", "volcano"}
POLICY, OVERLAY = "nvidia.com/v1/ClusterPolicy", "karpenter.sh/v1alpha1/NodeOverlay"
KINDS = {
    POLICY: "clusterpolicies",
    OVERLAY: "nodeoverlays",
    "karpenter.sh/v1/NodePool": "nodepools",
}
CLIENT = "nvidia.com/gpu.deploy.client"
CDI = {"cdi": {"enabled": True}}
NRI = {"cdi": {"enabled": True, "nriPluginEnabled": True}}
# The ClusterPolicy that each page leads to. EKS's AMI has a driver and a toolkit of its own.
PLATFORMS = {
    "eks": CDI | {"driver": {"enabled": False}, "toolkit": {"enabled": False}},
    "gke": CDI,
    "openshift": CDI,
    "gpu-operator": CDI,
}


@pytest.fixture(scope="module")
def own_plane():
    """The shared control plane must not see these definitions."""
    with control_plane() as plane:
        yield plane


@pytest.fixture
async def cluster(own_plane):
    async with open_cluster(own_plane) as cluster:
        for kind, plural in KINDS.items():
            await define(cluster, kind, plural)
        yield cluster


async def define(cluster, kind, plural):
    api_version, _, name = kind.rpartition("/")
    crd = minimal_definition(api_version, name, namespaced=False)
    crd["metadata"]["name"] = f"{plural}.{crd['spec']['group']}"
    crd["spec"]["names"]["plural"] = plural
    if not await cluster.get("CustomResourceDefinition", crd["metadata"]["name"]):
        await cluster.create(crd)
    await eventually(lambda: cluster.get(kind, None))


async def install(cluster, platform, *values):
    """Without the objects that are the same on every platform, and that take longest."""
    values += ("admissionPolicies=false", "flowSchema=false", "crds.queues=false")
    flags = [f"--values={PAGES / platform}.yaml", f"--set={','.join(values)}", "--no-hooks"]
    await cluster.helm("upgrade", "--install", "muster", ROOT / "charts" / "muster", *flags)


async def says(cluster, *expected):
    """Each is a check, a status and some words. The checks of platforms say nothing else."""

    async def passes():
        async with open_reader(cluster.kubeconfig, None) as reader:
            report = await examine(reader, None, None)
        found = [each for each in report.checks if each.check in CHECKS]
        assert [(each.check, each.status) for each in found] == [e[:2] for e in expected], found
        for each, (_, _, words) in zip(found, expected, strict=True):
            assert words in each.message

    await eventually_passes(passes)


async def set_policy(cluster, spec, **labels):
    await cluster.force_delete_all(POLICY)
    await cluster.create(custom(*POLICY.rsplit("/", 1), "cluster-policy", spec, labels=labels))


async def label(cluster, kind, name, labels):
    await cluster.patch(kind, name, {"metadata": {"labels": labels}})


async def test_each_platforms_agent_starts_and_doctor_names_what_would_stop_it(cluster):
    async def replace_agent():
        await cluster.force_delete_all("Pod")
        return (await eventually(lambda: cluster.list("Pod")))[0]

    assert {*PLATFORMS} == {page.stem for page in PAGES.glob("*.md")}
    cluster.start_controllers(["daemonset", "resourcequota"])
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    await cluster.create_all([sliced_node("n1"), runtime | {"metadata": {"name": "nvidia"}}])
    for platform, policy in PLATFORMS.items():
        await install(cluster, platform)
        await set_policy(cluster, policy)
        if platform == "gke":
            await says(cluster, ("agent-pods", "warning", "1 pod from before its last upgrade"))
        agent = await replace_agent()
        assert ("runtimeClassName" in agent["spec"]) == (platform != "eks")
        await says(cluster)
        if platform == "eks":
            await set_policy(cluster, CDI)
            await says(
                cluster,
                ("gpu-operator", "failed", "agent.deviceListStrategy=cdi-cri"),
                ("gpu-operator", "failed", "agent.runtimeClassName=nvidia"),
            )
            await set_policy(cluster, CDI, **{"app.kubernetes.io/version": "v25.3.4"})
            await says(cluster)

    await set_policy(cluster, {})
    await says(cluster, ("gpu-operator", "warning", "agent.deviceListStrategy=envvar"))
    await set_policy(cluster, NRI)
    await label(cluster, "Node", "n1", {CLIENT: "true"})
    await says(
        cluster,
        ("gpu-operator", "failed", "agent.nriAnnotations=true"),
        ("gpu-operator", "warning", "does not wait for the agent"),
    )
    selector = CLIENT.replace(".", r"\.")
    values = "nriAnnotations=true", "runtimeClassName=", f"nodeSelector.{selector}=other"
    await install(cluster, "gpu-operator", *(f"agent.{each}" for each in values))
    await cluster.force_delete_all("Pod")
    await says(
        cluster,
        ("agent-pods", "failed", "no agent runs on n1"),
        ("gpu-operator", "failed", f"in the namespace {cluster.namespace}"),
    )
    allowed = {"name": "NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES", "value": f"a, {cluster.namespace}"}
    await set_policy(cluster, NRI | {"toolkit": {"env": [allowed]}})

    level = {"pod-security.kubernetes.io/enforce": "baseline"}
    await label(cluster, "Namespace", cluster.namespace, level)
    await label(cluster, "Node", "n1", {CLIENT: "other"})
    await says(cluster, ("agent-pods", "failed", "enforce=privileged"))
    # Other API servers' refusals, as the DaemonSet controller would report them.
    uid = (await cluster.get("DaemonSet", "muster-agent"))["metadata"]["uid"]
    for year, refusal, remedy in (
        (2998, "insufficient quota to match these scopes", "criticalPodQuota=true"),
        (2999, "unable to validate against any security context constraint", "use the constraint"),
    ):
        event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": f"e{year}"}}
        event |= {"reason": "FailedCreate", "lastTimestamp": f"{year}-01-01T00:00:00Z"}
        about = {"uid": uid, "namespace": cluster.namespace}
        await cluster.create(event | {"involvedObject": about, "message": refusal})
        await says(cluster, ("agent-pods", "failed", remedy))
    await cluster.force_delete("DaemonSet", "muster-agent")


async def test_doctor_finds_another_driver_on_a_sliced_node(cluster):
    cases = {
        "nvidia-device-plugin-daemonset": {"nvidia.com/gpu.deploy.device-plugin": "true"},
        "nvidia-gpu-device-plugin-small-cos": {"cloud.google.com/gke-accelerator": "nvidia-l4"},
        "nvdp-nvidia-device-plugin": {},
        "nvdp-nvidia-device-plugin-gpu-feature-discovery": {},
    }
    for at, (owner, labels) in enumerate(cases.items()):
        plugin = pod(f"p{at}", nodeName=f"n{at}", metadata=owned_by("DaemonSet", owner))
        await cluster.create_all([sliced_node(f"n{at}", labels=labels), plugin])
    pool = {"name": "n3", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": "n3", "pool": pool}
    await cluster.create(custom("resource.k8s.io/v1", "ResourceSlice", "n3", spec))
    await says(
        cluster,
        ("drivers", "failed", "nvidia.com/gpu.deploy.device-plugin=false"),
        ("drivers", "failed", "gke-no-default-nvidia-gpu-device-plugin=true"),
        ("drivers", "failed", "runs on n2, so"),
        ("drivers", "failed", "DRA driver offers the cards of n3"),
    )


async def test_doctor_finds_slices_that_no_autoscaler_would_buy_for(cluster):
    await cluster.create(pod("p", requests=slice_of(20)))
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    await cluster.patch("Pod", "p", {"status": {"conditions": [condition]}}, subresource="status")
    await says(cluster)
    status = {"name": "cluster-autoscaler-status", "namespace": "kube-system"}
    await cluster.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": status})
    await says(cluster, ("autoscaler", "warning", "Cluster Autoscaler buys"))

    await cluster.create_all(yaml.safe_load_all((PAGES / "eks-karpenter.yaml").read_text()))
    await says(cluster, ("autoscaler", "warning", "sliced would offer nvidia.com/gpu-20gb"))
    await cluster.force_delete("Pod", "p")
    await says(cluster)
    await cluster.delete(OVERLAY, "sliced")
    await says(cluster, ("autoscaler", "warning", "any slice"))


async def test_doctor_finds_what_is_left_of_volcano(cluster):
    await cluster.create(definition("volcano"))
    await cluster.start_muster("--scheduler-name=volcano", "--no-leader-elect")
    keys = {"metadata": owned_by("Job", "train"), **member_of("volcano", "podgroup-train")}
    await cluster.create_all([pod(name, scheduler="volcano", **keys) for name in "ab"])
    keys = {"metadata": owned_by("Job", "part"), **member_of("volcano", "podgroup-part")}
    keys["labels"] = {"jobset.sigs.k8s.io/jobset-name": "whole"}
    await cluster.create_all([pod(name, scheduler="volcano", **keys) for name in "cd"])
    await says(cluster)

    await define(cluster, "batch.volcano.sh/v1alpha1/Job", "jobs")
    labels = {"app": "volcano-scheduler"}
    template = {"metadata": {"labels": labels}, "spec": pod("")["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    await cluster.create(custom("apps/v1", "Deployment", "volcano", spec, labels=labels))
    ready = {"status": {"replicas": 1, "readyReplicas": 1}}
    await cluster.patch("Deployment", "volcano", ready, subresource="status")
    await says(
        cluster,
        ("volcano", "warning", f"groups the pods of {cluster.namespace}/train, and Muster"),
        ("volcano", "warning", "is Muster's copy"),
        ("volcano", "failed", "both answer to volcano"),
    )
