"""The chart's agent and admission policies, on a real API server."""

import re
from contextlib import asynccontextmanager
from functools import partial
from unittest import mock

import anyio
import pytest
import yaml

from muster.kube.client import ApiError, Client
from muster.kube.credentials import load_credentials
from muster.sandbox import control_plane
from tests.support.api import Api
from tests.support.cluster import open_cluster
from tests.support.command import ROOT
from tests.support.manifests import node, pod, slice_of, sliced_node
from tests.support.waiting import eventually, eventually_passes

CHART = ROOT / "charts" / "muster"
HOME = "default"
VALIDATOR, PAUSED = "nvidia.com/gpu.deploy.operator-validator", "paused-for-driver-upgrade"
WRITTEN = ("muster.dev/gpu", "muster.dev/placement", "muster.dev/trace-id")
CRITICAL = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}


@pytest.fixture(scope="module")
def own_plane(tmp_path_factory):
    """The policies would refuse the pods that other tests make up. It has GKE's limit as well."""
    api = {"apiVersion": "apiserver.config.k8s.io/v1"}
    limited = [{"resource": "pods", "matchScopes": [CRITICAL]}]
    quota = api | {"kind": "ResourceQuotaConfiguration", "limitedResources": limited}
    plugins = [{"name": "ResourceQuota", "configuration": quota}]
    config = tmp_path_factory.mktemp("admission") / "config.yaml"
    config.write_text(yaml.safe_dump(api | {"kind": "AdmissionConfiguration", "plugins": plugins}))
    usual = control_plane._apiserver_flags

    def flags(*arguments):
        return [*usual(*arguments), f"--admission-control-config-file={config}"]

    with (
        mock.patch.object(control_plane, "_apiserver_flags", flags),
        control_plane.control_plane() as plane,
    ):
        yield plane


@pytest.fixture
async def cluster(own_plane):
    """With the chart installed, and Muster itself not running."""
    async with open_cluster(own_plane) as cluster:
        if not await cluster.get("DaemonSet", "muster-agent", namespace=HOME):
            await cluster.helm("install", "muster", CHART, "--namespace", HOME)
        yield cluster


async def refused(call, message):
    """A policy, or a role, takes a moment to come into force. So `call` must be a dry run."""

    async def is_refused():
        try:
            await call()
        except ApiError as error:
            refusal = error.message
        else:
            refusal = "none"
        assert message in refusal

    await eventually_passes(is_refused)


async def dry_run(api, method, kind, name, body):
    options = {"content_type": "application/merge-patch+json"} if method == "PATCH" else {}
    path = await api.path(kind, name)
    return await api.call(method, path, body, params={"dryRun": "All"}, **options)


async def refuses_pod(api, manifest, message):
    await refused(lambda: dry_run(api, "POST", "Pod", None, manifest), message)


async def refuses_patch(api, kind, name, patch, message):
    await refused(lambda: dry_run(api, "PATCH", kind, name, patch), message)


def annotating(key, value="x"):
    return {"metadata": {"annotations": {key: value}}}


@asynccontextmanager
async def acting_as(cluster, account, *, on_node=None):
    """With `on_node`, the token is one that a kubelet would give to a pod there."""
    spec = {}
    if on_node:
        manifest = pod(account, nodeName=on_node, serviceAccountName=account)
        manifest["metadata"]["namespace"] = HOME
        await cluster.create(manifest)
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": account}}
    path = await cluster.path("ServiceAccount", f"{account}/token", HOME)
    token = (await cluster.call("POST", path, {"spec": spec}))["status"]["token"]
    credentials = await load_credentials(cluster.plane.write_kubeconfig(account, token=token))
    async with Client(credentials, connections=1) as client:
        yield Api(client, cluster.namespace)


async def test_the_agent_runs_on_opted_in_nodes_with_mps_in_a_container_of_its_own(cluster):
    daemons = (await cluster.get("DaemonSet", "muster-agent", namespace=HOME))["spec"]
    spec = daemons["template"]["spec"]
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert [term["matchExpressions"] for term in required["nodeSelectorTerms"]] == [
        [
            {"key": key, "operator": "In", "values": ["mps"]},
            {"key": VALIDATOR, "operator": "NotIn", "values": [PAUSED]},
        ]
        for key in ("muster.dev/gpu-slicing", "nos.nebuly.com/gpu-partitioning")
    ]
    assert [each["args"] for each in spec["containers"]] == [["agent"], ["agent", "--mps-daemons"]]
    assert daemons["updateStrategy"]["type"] == "OnDelete"

    manifest = pod("agent") | {"spec": spec}
    await refuses_pod(cluster, manifest, "insufficient quota to match these scopes")
    quota = (await render(cluster))["ResourceQuota"]
    await cluster.create(quota)
    status = {"status": {"hard": quota["spec"]["hard"], "used": {"pods": "0"}}}
    await cluster.patch("ResourceQuota", "muster", status, subresource="status")
    await cluster.create(manifest)


async def render(cluster, **values):
    arguments = ("template", "muster", CHART, "--values", "-")
    text = (await cluster.helm(*arguments, stdin=yaml.safe_dump(values))).stdout
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


async def test_openshift_may_admit_the_agent_and_selinux_lets_it_reach_the_kubelet(cluster):
    constraint = {"group": "security.openshift.io", "resource": "securitycontextconstraints"}
    spec = {
        "user": f"system:serviceaccount:{HOME}:muster-agent",
        "resourceAttributes": constraint | {"verb": "use", "name": "privileged", "namespace": HOME},
    }
    path = await cluster.path("authorization.k8s.io/v1/SubjectAccessReview")
    assert (await cluster.call("POST", path, {"spec": spec}))["status"]["allowed"]
    daemons = await cluster.get("DaemonSet", "muster-agent", namespace=HOME)
    agent = daemons["spec"]["template"]["spec"]["containers"][0]
    assert agent["securityContext"]["seLinuxOptions"] == {"type": "spc_t"}


@pytest.mark.parametrize(
    ("strategy", "host_path", "mounted_at"),
    [
        ("cdi-cri", "/var/run/cdi", "/var/run/cdi"),
        ("volume-mounts", "/dev/null", "/var/run/nvidia-container-devices/all"),
    ],
)
async def test_values_for_the_gpu_operator(cluster, strategy, host_path, mounted_at):
    client = {"nvidia.com/gpu.deploy.client": "true"}
    agent = {"deviceListStrategy": strategy, "nriAnnotations": True, "nodeSelector": client}
    template = (await render(cluster, agent=agent))["DaemonSet"]["spec"]["template"]
    spec = template["spec"]
    assert template["metadata"]["annotations"] == {
        f"nvidia.cdi.k8s.io/container.{each['name']}": "management.nvidia.com/gpu=all"
        for each in spec["containers"]
    }
    assert spec["nodeSelector"] == client
    assert spec["containers"][0]["args"] == ["agent", f"--device-list-strategy={strategy}"]
    sources = {each["name"]: each["hostPath"]["path"] for each in spec["volumes"]}
    mounts = spec["containers"][0]["volumeMounts"]
    assert {sources[each["name"]]: each["mountPath"] for each in mounts}[host_path] == mounted_at


async def test_a_released_agent_outlives_helm_upgrades_and_leaves_for_a_drivers(cluster, tmp_path):
    release = re.search(r"RELEASE := (\w+)", (ROOT / "Makefile").read_text())[1]
    archive = tmp_path / "released.tgz"
    command = ["git", "archive", f"--output={archive}", f"{release}:charts", "muster"]
    if (await anyio.run_process(command, cwd=ROOT, check=False)).returncode:
        pytest.skip("this checkout lacks the released commit")

    async def pods():
        return [
            each
            for each in await cluster.list("Pod")
            if "deletionTimestamp" not in each["metadata"]
        ]

    async def has_left():
        return not await pods()

    async def upgraded(flag):
        await cluster.helm("upgrade", "old", CHART, flag)

        async def is_seen():
            daemons = await cluster.get("DaemonSet", "old-muster-agent")
            assert daemons["status"]["observedGeneration"] == daemons["metadata"]["generation"]
            return daemons["spec"]["template"]["spec"]

        return await eventually_passes(is_seen)

    async def label(value):
        await cluster.patch("Node", "n1", {"metadata": {"labels": {VALIDATOR: value}}})

    cluster.start_controllers(["daemonset"])
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    await cluster.create_all([sliced_node("n1"), runtime | {"metadata": {"name": "nvidia"}}])
    values = "admissionPolicies=false,flowSchema=false,crds.queues=false,agent.priorityClassName="
    await cluster.helm("install", "old", archive, f"--set={values}")
    (first,) = await eventually(pods)
    name = first["metadata"]["name"]
    binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "n1"}}
    await cluster.call("POST", await cluster.path("Pod", f"{name}/binding"), binding)

    # The image may be the released one too, so its containers get no new flag.
    spec = await upgraded("--reuse-values")
    assert [each["args"] for each in spec["containers"]] == [["agent"], ["agent", "--mps-daemons"]]
    assert not {"initContainers", "runtimeClassName"} & spec.keys()
    await upgraded("--reset-then-reuse-values")
    assert [each["metadata"]["uid"] for each in await pods()] == [first["metadata"]["uid"]]

    await label(PAUSED)
    await eventually(has_left)
    await cluster.force_delete("Pod", name)
    await label("true")
    (second,) = await eventually(pods)
    assert second["spec"]["runtimeClassName"] == "nvidia"
    assert second["spec"]["initContainers"][0]["args"] == ["agent", "--mount-shm=50%"]
    assert second["spec"]["containers"][0]["args"] == ["agent"]


async def test_values_shape_the_agent_or_leave_it_out(cluster):
    rendered = partial(render, cluster)
    agent = {"pretendGpus": [80, 16], "kubeletDir": "/data/k/", "runtimeClassName": "nvidia"}
    spec = (await rendered(agent=agent))["DaemonSet"]["spec"]["template"]["spec"]
    assert [each["args"] for each in spec["containers"]] == [["agent", "--pretend-gpus=80,16"]]
    assert spec["volumes"][1]["hostPath"]["path"] == "/data/k/pod-resources"
    assert (spec["runtimeClassName"], spec["hostPID"]) == ("nvidia", False)

    bare = await rendered(agent={"enabled": False}, admissionPolicies=False)
    assert not {"DaemonSet", "ResourceQuota", "ValidatingAdmissionPolicy"} & bare.keys()


async def test_the_agent_may_write_only_its_own_annotation_on_its_own_node(cluster):
    await cluster.create_all([node("n1"), node("n2")])
    inventory = annotating("muster.dev/gpu-inventory")
    async with acting_as(cluster, "muster-agent") as nowhere:
        await refuses_patch(nowhere, "Node", "n1", inventory, "only the node that its pod runs on")
    async with acting_as(cluster, "muster-agent", on_node="n1") as agent:
        await refuses_patch(agent, "Node", "n2", inventory, "only the node that its pod runs on")
        await refuses_other_changes(agent, annotating("slices.muster.dev/4gb"))
        await refuses_pod(agent, pod("mine"), "forbidden")
        await agent.patch("Node", "n1", inventory)
        assert await agent.list("Pod", namespace="*", fieldSelector="spec.nodeName=n1")


async def refuses_other_changes(api, foreign_annotation):
    for patch in (
        foreign_annotation,
        {"spec": {"unschedulable": True}},
        {"metadata": {"labels": {"pool": "x"}}},
        {"metadata": {"finalizers": ["example.com/x"]}},
    ):
        await refuses_patch(api, "Node", "n1", patch, "nothing on a node but its own annotations")


async def test_the_scheduler_may_only_ask_nodes_for_sizes(cluster):
    await cluster.create(node("n1"))
    await cluster.patch("Node", "n1", annotating("example.com/note"))
    async with acting_as(cluster, "muster") as scheduler:
        await refuses_other_changes(scheduler, annotating("muster.dev/gpu-inventory"))
        await refuses_other_changes(scheduler, annotating("example.com/note", None))
        await scheduler.patch("Node", "n1", annotating("slices.muster.dev/4gb"))


async def test_slice_pods_cannot_bypass_muster_but_other_pods_are_left_alone(cluster):
    def variants(requests):
        def with_container(**fields):
            manifest = pod("p", requests=requests)
            manifest["spec"]["containers"][0] |= fields
            return manifest

        in_init = pod("p", scheduler="other")
        in_init["spec"]["initContainers"] = with_container(name="init")["spec"]["containers"]
        yield in_init, "needs the schedulerName muster"
        yield pod("p", requests=requests, scheduler="other"), "needs the schedulerName muster"
        yield pod("p", requests=requests, nodeName="n1"), "may not set nodeName"
        for name in ("NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "CUDA_MPS_PIPE_DIRECTORY"):
            yield with_container(env=[{"name": name, "value": "x"}]), "override its card or its cap"
        shared = with_container(volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}])
        shared["spec"]["volumes"] = [{"name": "shm", "emptyDir": {}}]
        yield shared, "may not mount a volume at /dev/shm"
        listing = {"name": "shm", "mountPath": "/var/run/nvidia-container-devices/all"}
        listed = with_container(volumeMounts=[listing])
        listed["spec"]["volumes"] = shared["spec"]["volumes"]
        yield listed, "which would override its card"

    for manifest, message in variants(slice_of(4)):
        await refuses_pod(cluster, manifest, message)
    for requests in ({}, {"nvidia.com/gpu": 1}, {"nvidia.com/mig-1g.5gb": 1}):
        for manifest, _ in variants(requests):
            await dry_run(cluster, "POST", "Pod", None, manifest)
    proper, blind = pod("proper", requests=slice_of(4)), {"name": "NVIDIA_VISIBLE_DEVICES"}
    proper["spec"]["containers"].append({"name": "logs", "image": "logs", "env": [blind]})
    blind["value"] = "all"
    await refuses_pod(cluster, proper, "override its card or its cap")
    blind["value"] = "void"
    await cluster.create(proper)
    await cluster.kubectl("run", "bare", "--image=main")


async def test_only_musters_bindings_carry_its_annotations(cluster):
    await cluster.create(pod("p"))
    account = {"apiVersion": "v1", "kind": "ServiceAccount"}
    await cluster.create(account | {"metadata": {"name": "other", "namespace": HOME}})
    role = ("--clusterrole=system:kube-scheduler", f"--serviceaccount={HOME}:other")
    await cluster.kubectl("create", "clusterrolebinding", "other", *role)

    def binding(annotations):
        metadata = {"name": "p", "annotations": annotations}
        return {"metadata": metadata, "target": {"kind": "Node", "name": "n1"}}

    async with acting_as(cluster, "other") as other:
        for key in WRITTEN:
            for kind, name in (("Pod", "p/binding"), ("Binding", None)):
                attempt = partial(dry_run, other, "POST", kind, name, binding({key: "x"}))
                await refused(attempt, "only Muster may put its annotations")
        await other.call("POST", await other.path("Pod", "p/binding"), binding({"note": "x"}))


async def test_muster_binds_under_its_policies_and_then_no_one_edits_what_it_wrote(cluster):
    async def stored(name):
        return await cluster.get("Pod", name)

    async def have_been_handled():
        bound, waiting = await stored("bound"), await stored("waiting")
        return bound["spec"].get("nodeName") and waiting["status"].get("conditions")

    for key in WRITTEN:
        await refuses_pod(cluster, pod("p", annotations={key: "x"}), f"writes the annotation {key}")
    await cluster.create(sliced_node("n1"))
    cluster.start_kubelet()
    kubeconfig = await cluster.service_account_kubeconfig("muster", namespace=HOME)
    await cluster.start_muster("--no-leader-elect", kubeconfig=kubeconfig)
    await cluster.create_all([pod("bound", requests=slice_of(4)), pod("waiting", gpus=9)])
    await eventually(have_been_handled)
    assert (await stored("bound"))["metadata"]["annotations"]["muster.dev/gpu"]

    for key in WRITTEN:
        for name, value in (("bound", "x"), ("bound/status", "x"), ("waiting", "x")):
            await refuses_patch(cluster, "Pod", name, annotating(key, value), "only Muster writes")
    removal = annotating("muster.dev/gpu", None)
    await refuses_patch(cluster, "Pod", "bound", removal, "only Muster writes")
    await cluster.patch("Pod", "bound", annotating("example.com/note"))
    await cluster.set_phase("bound", "Succeeded")
