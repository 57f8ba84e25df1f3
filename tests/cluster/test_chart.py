"""The chart, put through the real Helm and a real API server."""

import re
from itertools import product
from pathlib import Path

import pytest
import yaml

from muster.kube.client import ApiError
from muster.sandbox.control_plane import control_plane
from tests.support.cluster import open_cluster
from tests.support.manifests import queue
from tests.support.waiting import eventually, eventually_passes

CHART = Path(__file__).parents[2] / "charts" / "muster"
CRD = "CustomResourceDefinition"

GODEL = "scheduling.godel.kubewharf.io"
SCHEDULER_PLUGINS = "scheduling.x-k8s.io"
KOORDINATOR = "scheduling.sigs.k8s.io"
VOLCANO = "scheduling.volcano.sh"
DIALECTS = {GODEL, SCHEDULER_PLUGINS, KOORDINATOR, VOLCANO}
QUEUES = "queues.muster.dev"

ALL_CRDS = {"godel": True, "schedulerPlugins": True, "koordinator": True, "volcano": True}
NO_CRDS = dict.fromkeys(ALL_CRDS, False)


@pytest.fixture(scope="module")
def own_plane():
    """These tests create and delete definitions, which the shared control plane must not see."""
    with control_plane() as plane:
        yield plane


@pytest.fixture
async def cluster(own_plane):
    async with open_cluster(own_plane) as cluster:
        yield cluster
        await cluster.force_delete_all(CRD)

        async def none_is_left():
            return not await cluster.list(CRD)

        await eventually(none_is_left)


async def helm(cluster, command, release="muster", *, check=True, **values):
    arguments = (command, release, CHART, "--namespace", cluster.namespace, "--values", "-")
    return await cluster.helm(*arguments, stdin=yaml.safe_dump(values), check=check)


async def definitions(cluster):
    """Each PodGroup definition by its group, with everything that a write to it would change."""
    found = {}
    for crd in await cluster.list(CRD, fieldSelector=f"metadata.name!={QUEUES}"):
        metadata = crd["metadata"]
        del metadata["resourceVersion"], metadata["managedFields"]  # These follow the status too.
        found[crd["spec"]["group"]] = metadata, crd["spec"]
    return found


def pod_group(group, **fields):
    api = f"{group}/{'v1beta1' if group == VOLCANO else 'v1alpha1'}"
    return {"apiVersion": api, "kind": "PodGroup", "metadata": {"name": "train"}, **fields}


def foreign_definition(group):
    """What another project might have installed."""
    version = {
        "name": "v1alpha1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": {"type": "object", "description": "Not Muster's."}},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": CRD,
        "metadata": {"name": f"podgroups.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [version],
        },
    }


async def pod_template(cluster):
    return (await cluster.get("Deployment", "muster"))["spec"]["template"]


async def test_the_defaults_define_two_dialects_and_each_has_a_switch(cluster):
    await helm(cluster, "install", crds=NO_CRDS)
    assert await definitions(cluster) == {}
    await helm(cluster, "upgrade", logLevel="info")
    assert set(await definitions(cluster)) == {GODEL, SCHEDULER_PLUGINS}
    await helm(cluster, "upgrade", crds={"volcano": True})
    assert set(await definitions(cluster)) == {GODEL, SCHEDULER_PLUGINS, VOLCANO}
    await helm(cluster, "upgrade", crds={"koordinator": True})
    assert set(await definitions(cluster)) == DIALECTS


async def test_a_definition_that_was_there_first_is_never_touched(cluster):
    await cluster.create(foreign_definition(GODEL))
    before = (await definitions(cluster))[GODEL]

    await helm(cluster, "install")
    await helm(cluster, "upgrade", replicas=3)
    await cluster.helm("uninstall", "muster")
    after = await definitions(cluster)
    assert after[GODEL] == before
    assert set(after) == {GODEL, SCHEDULER_PLUGINS}


async def test_a_definition_that_its_own_project_replaced_is_never_touched(cluster):
    await helm(cluster, "install")
    await cluster.kubectl("replace", "-f", "-", stdin=yaml.safe_dump(foreign_definition(GODEL)))
    before = await definitions(cluster)

    await helm(cluster, "upgrade", replicas=3)
    await cluster.helm("rollback", "muster", "1")
    await cluster.helm("uninstall", "muster")
    assert await definitions(cluster) == before


async def test_another_projects_chart_can_take_its_definition_over(cluster, tmp_path):
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: godel, version: 1.0.0}")
    (tmp_path / "templates" / "crd.yaml").write_text(yaml.safe_dump(foreign_definition(GODEL)))
    await helm(cluster, "install")
    await cluster.create(pod_group(GODEL, spec={"minMember": 2}))

    refusal = await cluster.helm("install", "godel", tmp_path, check=False)
    assert "invalid ownership metadata" in refusal.stderr
    await cluster.helm("install", "godel", tmp_path, "--take-ownership")
    await helm(cluster, "upgrade", replicas=3)
    assert "Not Muster's." in str((await definitions(cluster))[GODEL])
    assert await cluster.get(f"{GODEL}/v1alpha1/PodGroup", "train")


async def test_definitions_and_their_groups_outlive_switches_and_releases(cluster):
    await helm(cluster, "install", crds=ALL_CRDS)
    await cluster.create(pod_group(GODEL, spec={"minMember": 2}))
    before = await definitions(cluster)
    assert set(before) == DIALECTS

    await helm(cluster, "upgrade", crds=NO_CRDS)
    await cluster.helm("uninstall", "muster")
    assert await cluster.get("Deployment", "muster") is None
    for release in ("muster", "other"):
        await helm(cluster, "install", release, crds=ALL_CRDS)
        await cluster.helm("uninstall", release)
    assert await definitions(cluster) == before
    assert await cluster.get(f"{GODEL}/v1alpha1/PodGroup", "train")


async def test_the_queue_definition_follows_its_own_release_and_outlives_it(cluster):
    columns = "/spec/versions/0/additionalPrinterColumns"

    async def make_old():
        patch = [{"op": "remove", "path": columns}]
        await cluster.patch(CRD, QUEUES, patch, content_type="application/json-patch+json")

    async def is_current():
        return "additionalPrinterColumns" in (await cluster.get(CRD, QUEUES))["spec"]["versions"][0]

    await helm(cluster, "install", crds={"queues": False})
    assert await cluster.get(CRD, QUEUES) is None
    await helm(cluster, "upgrade", replicas=1)
    await cluster.create(queue("team"))
    await make_old()
    await helm(cluster, "install", "other")
    assert not await is_current()
    await helm(cluster, "upgrade", replicas=1)
    assert await is_current()

    await helm(cluster, "upgrade", crds={"queues": False})
    await helm(cluster, "upgrade", replicas=1)
    await cluster.helm("uninstall", "muster", "other")
    await make_old()
    await helm(cluster, "install")
    assert await is_current()
    assert await cluster.get("muster.dev/v1/Queue", "team")


async def test_a_tool_that_only_renders_always_gets_definitions_it_may_not_prune(cluster):
    await helm(cluster, "install")
    rendered = yaml.safe_load_all((await helm(cluster, "template")).stdout)
    marks = {
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    }
    # No hook among the marks: Argo CD deletes a hook before it runs it again.
    assert {
        each["spec"]["group"]: each["metadata"]["annotations"]
        for each in rendered
        if each and each["kind"] == CRD
    } == {GODEL: marks, SCHEDULER_PLUGINS: marks, "muster.dev": marks}


async def test_the_definitions_keep_what_their_clients_write(cluster):
    await helm(cluster, "install", crds=ALL_CRDS)
    spec = {
        "minMember": 2,
        "minResources": {"cpu": 4, "memory": "8Gi"},
        "minTaskMember": {"worker": 2},
        "queue": "research",
        "affinity": {"podGroupAffinity": {"required": [{"topologyKey": "rack"}]}},
        "subGroupPolicy": [{"name": "shard", "subGroupSize": 2}],
        "fieldOfTheFuture": True,
    }
    status = {"phase": "Pending", "conditions": [{"phase": "Pending", "status": "True"}]}
    for group in DIALECTS:
        manifest = pod_group(group, spec=spec, status=status)
        stored = await cluster.create(manifest)
        if group in (GODEL, SCHEDULER_PLUGINS):
            assert "status" not in stored
            kind, patch = f"{manifest['apiVersion']}/PodGroup", {"status": status}
            stored = await cluster.patch(kind, "train", patch, subresource="status")
        assert (stored["spec"], stored["status"]) == (spec, status)

    with pytest.raises(ApiError, match=r"spec\.minMember"):
        await cluster.create(pod_group(SCHEDULER_PLUGINS, spec={"minMember": 0}))


async def test_by_default_kubectl_takes_podgroups_to_mean_godels(cluster):
    await helm(cluster, "install")
    await cluster.create(pod_group(GODEL, spec={"minMember": 2}))
    listing = await cluster.kubectl("get", "podgroups")
    assert listing.stdout.split()[:7] == [
        "NAME",
        "PHASE",
        "MINMEMBER",
        "RUNNING",
        "AGE",
        "train",
        "2",
    ]


@pytest.mark.parametrize(
    ("values", "culprit"),
    [
        ({"replicas": -1}, "replicas"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"schedulerNames": []}, "schedulerNames"),
        ({"schedulerNames": ["Not a name"]}, "schedulerNames"),
        ({"schedulerNames": ["default-scheduler"]}, "schedulerNames"),
        ({"crds": {"volcano": "false"}}, "volcano"),
        ({"crds": {"kai": True}}, "kai"),
        ({"otlp": {"endpoint": "collector:4318"}}, "endpoint"),
        ({"otlp": {"protocol": "udp"}}, "protocol"),
        ({"logLevel": "loud"}, "logLevel"),
        ({"config": {"action": "allocate"}}, "action"),
        ({"config": {"plugins": {"packing": {"strategy": "spread"}}}}, "strategy"),
        ({"config": {"coordinator": {"halfLife": "1h"}}}, "halfLife"),
        ({"agent": {"pretendGpus": [0]}}, "pretendGpus"),
        ({"agent": {"deviceListStrategy": "cdi"}}, "deviceListStrategy"),
        ({"agent": {"shmSize": "8GB"}}, "shmSize"),
        ({"image": {"repository": ""}}, "repository"),
    ],
)
async def test_the_schema_refuses_a_bad_value_by_name(cluster, values, culprit):
    refusal = await helm(cluster, "template", check=False, **values)
    assert refusal.returncode != 0
    assert re.search(f"schema.*{culprit}", refusal.stderr, re.DOTALL)


async def test_a_misspelt_action_is_refused_and_a_plugins_action_is_not(cluster):
    slips = {
        "reclam": "reclaim",
        "premept": "preempt",
        "Reserves": "reserve",
        "allocete": "allocate",
    }
    for name, meant in slips.items():
        refusal = await helm(cluster, "template", check=False, config={"actions": f"ours, {name}"})
        assert f'names "{name}": did you mean "{meant}"?' in refusal.stderr
    actions = "approval, allocate, consolidate, reclaim, preempt, reserve, preserve,"
    config = {"actions": actions, "configurations": [{"name": "preserve"}]}
    assert actions in (await helm(cluster, "template", config=config)).stdout


async def test_values_reach_the_pods(cluster):
    config = {"actions": "allocate", "tiers": [{"plugins": [{"name": "packing"}]}]}
    config["plugins"] = {"victims": {}, "packing": {"arguments": {"strategy": "spread"}}}
    config["coordinator"] = {"usageHalfLife": "1h", "filterPlugins": ["quota"]}
    placement = {
        "imagePullSecrets": [{"name": "pull"}],
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
    }
    await helm(
        cluster,
        "install",
        image={"repository": "team/muster", "tag": "7"},
        schedulerNames=["muster", "volcano"],
        config=config,
        logLevel="debug",
        otlp={"endpoint": "http://collector:4317", "protocol": "grpc"},
        env=[{"name": "OTEL_SERVICE_NAME", "value": "gpus"}],
        **placement,
    )
    spec = (await pod_template(cluster))["spec"]
    assert {field: spec[field] for field in placement} == placement
    (container,) = spec["containers"]
    assert container["image"] == "team/muster:7"
    assert container["args"] == [
        "run",
        "--probe-listen=0.0.0.0:10252",
        "--scheduler-name=muster",
        "--scheduler-name=volcano",
        "--config=/etc/muster/config.yaml",
    ]
    assert {variable["name"]: variable["value"] for variable in container["env"]} == {
        "MUSTER_LEASE_NAME": "muster",
        "MUSTER_LOG_LEVEL": "debug",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4317",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_SERVICE_NAME": "gpus",
    }
    assert container["volumeMounts"][0]["mountPath"] == "/etc/muster"
    mounted = await cluster.get("ConfigMap", spec["volumes"][0]["configMap"]["name"])
    assert yaml.safe_load(mounted["data"]["config.yaml"]) == config


async def test_a_change_of_the_config_reaches_the_pods_file_and_replaces_no_pod(cluster):
    await helm(cluster, "install")
    first = await pod_template(cluster)
    [mount] = first["spec"]["containers"][0]["volumeMounts"]
    assert "subPath" not in mount
    for config in ({"actions": "allocate"}, {}, None):
        await helm(cluster, "upgrade", config=config)
        assert await pod_template(cluster) == first
        mounted = await cluster.get("ConfigMap", first["spec"]["volumes"][0]["configMap"]["name"])
        assert yaml.safe_load(mounted["data"]["config.yaml"]) == (config or {})


async def test_two_restricted_replicas_run_under_one_disruption_budget(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    await cluster.patch("Namespace", cluster.namespace, {"metadata": {"labels": labels}})
    await helm(cluster, "install", config={"actions": "allocate"})
    deployment = (await cluster.get("Deployment", "muster"))["spec"]
    assert deployment["replicas"] == 2

    pod = {"apiVersion": "v1", "kind": "Pod", **deployment["template"]}
    pod["metadata"]["generateName"] = "muster-"
    admitted = await cluster.create(pod)
    assert admitted["spec"]["schedulerName"] == "default-scheduler"
    assert admitted["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    budget = (await cluster.get("PodDisruptionBudget", "muster"))["spec"]
    assert budget["selector"] == deployment["selector"]

    del pod["spec"]["securityContext"]
    with pytest.raises(ApiError, match="violates PodSecurity"):
        await cluster.create(pod)


async def test_two_releases_share_a_namespace_but_not_a_lease(cluster):
    for release in ("blue", "green"):
        await helm(cluster, "install", release, schedulerNames=[release])
    leases = {
        variable["value"]
        for deployment in await cluster.list("Deployment")
        for variable in deployment["spec"]["template"]["spec"]["containers"][0]["env"]
        if variable["name"] == "MUSTER_LEASE_NAME"
    }
    assert leases == {"blue-muster", "green-muster"}


def rights(groups, resources, verbs, name=None):
    return set(product(groups, resources.split(), verbs.split(), [name]))


async def rights_of(cluster, account, namespace):
    """Everything that the API server says a service account may do in a namespace."""
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    }
    user = f"system:serviceaccount:{cluster.namespace}:{account}"
    command = ("create", "--as", user, "--validate=false", "-o", "yaml", "-f", "-")
    answer = await cluster.kubectl(*command, stdin=yaml.safe_dump(review))
    return {
        right
        for rule in yaml.safe_load(answer.stdout)["status"]["resourceRules"]
        for right in product(
            rule["apiGroups"], rule["resources"], rule["verbs"], rule.get("resourceNames", [None])
        )
    }


async def test_the_service_account_may_do_what_muster_needs_and_nothing_else(cluster):
    storage = "storageclasses csinodes csidrivers csistoragecapacities volumeattachments"
    devices = "deviceclasses devicetaintrules resourceclaimtemplates resourceslices"
    everywhere = {
        *rights([""], "nodes namespaces resourcequotas", "list watch"),
        *rights(["resource.k8s.io"], devices, "list watch"),
        *rights(["resource.k8s.io"], "resourceclaims", "list watch patch"),
        *rights(["resource.k8s.io"], "resourceclaims/status resourceclaims/binding", "patch"),
        *rights([""], "nodes", "patch"),
        *rights(["muster.dev"], "placements", "create"),
        *rights([""], "pods", "list watch get delete"),
        *rights([""], "pods/binding events", "create"),
        *rights([""], "pods/status", "patch"),
        *rights([""], "configmaps", "get list create patch", name="muster-status"),
        *rights([""], "persistentvolumeclaims persistentvolumes", "list watch patch"),
        *rights(["batch"], "jobs", "list watch patch"),
        *rights(["muster.dev"], "queues", "list watch"),
        *rights(["muster.dev"], "queues/status", "patch"),
        *rights(["policy"], "poddisruptionbudgets", "list watch"),
        *rights(["scheduling.k8s.io"], "priorityclasses", "list watch"),
        *rights(["storage.k8s.io"], storage, "list watch"),
        *rights(DIALECTS, "podgroups", "list watch patch"),
        *rights(DIALECTS, "podgroups/status", "patch"),
        *rights(["scheduling.k8s.io", "scheduling.run.ai"], "podgroups", "list watch"),
        *rights(["scheduling.k8s.io", "scheduling.run.ai"], "podgroups/status", "patch"),
        *rights(["kai.scheduler"], "topologies", "list watch"),
        *rights(["topology.volcano.sh"], "hypernodes", "list watch"),
    }
    at_home = {
        *rights(["coordination.k8s.io"], "leases", "create"),
        *rights(["coordination.k8s.io"], "leases", "get update", name="muster"),
        *rights([""], "configmaps", "get create patch", name="muster-usage"),
        *rights([""], "configmaps", "get create patch", name="muster-gpu-hours"),
        *rights([""], "configmaps", "get create patch", name="muster-schedulers"),
    }
    await helm(cluster, "install")
    anyones = await rights_of(cluster, "stranger", "default")

    async def granted():
        assert await rights_of(cluster, "muster", "default") - anyones == everywhere
        assert await rights_of(cluster, "muster", cluster.namespace) - anyones == (
            everywhere | at_home
        )

    await eventually_passes(granted)


async def test_lease_requests_do_not_queue_behind_the_others(cluster):
    await helm(cluster, "install")
    kubeconfig = await cluster.service_account_kubeconfig("muster")
    levels = await cluster.list("flowcontrol.apiserver.k8s.io/v1/PriorityLevelConfiguration")
    level_names = {level["metadata"]["uid"]: level["metadata"]["name"] for level in levels}

    async def level_of(path):
        command = ("--kubeconfig", kubeconfig, "-v=8", "get", "--raw", path)
        log = (await cluster.kubectl(*command, check=False)).stderr
        return level_names[re.search(r"Pf-Prioritylevel-Uid: (\S+)", log)[1]]

    async def classified():
        assert await level_of(await cluster.path("Lease", "muster")) == "leader-election"
        assert await level_of("/api/v1/pods") == "workload-high"

    await eventually_passes(classified)
