"""A gang's nodes, asked of a stand-in autoscaler by a Muster that has only the chart's rights."""

import yaml

from muster.cli.doctor.checks import examine
from muster.kube.reading import Reader
from muster.model.provisioning import CONSUMES, PROVISIONING_API
from muster.sandbox.definitions import minimal_definition
from tests.support.command import EXAMPLES, ROOT
from tests.support.gangs import Gangs
from tests.support.manifests import gang, node
from tests.support.teams import serve_queues
from tests.support.waiting import eventually, eventually_passes

REQUEST = f"{PROVISIONING_API}/ProvisioningRequest"
DEFINITION = minimal_definition(PROVISIONING_API, "ProvisioningRequest", namespaced=True)
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
APART = {"labelSelector": {"matchLabels": {"app": "g"}}, "topologyKey": "kubernetes.io/hostname"}
POOL = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
CONSTRAINTS = {
    "labels": {"app": "g"},
    "nodeSelector": {"pool": "h100"},
    "tolerations": [{"operator": "Exists"}],
    "topologySpreadConstraints": [{"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **APART}],
    "affinity": {
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [POOL]}},
        "podAntiAffinity": {REQUIRED: [APART]},
    },
}


async def grant(cluster, *values):
    chart = (ROOT / "charts/muster", "-n", cluster.namespace, "--show-only", "templates/rbac.yaml")
    rbac = await cluster.helm("template", "muster", *chart, *values)
    await cluster.kubectl("apply", "-f", "-", stdin=rbac.stdout)


async def warned(cluster, words):
    async def check():
        status = (await cluster.get("muster.dev/v1/Queue", "research")).get("status", {})
        assert words in " ".join(status.get("warnings", ())), status

    await eventually_passes(check)


async def buy_nodes(cluster, request):
    """As an autoscaler does, which knows only the request and its templates."""
    for pod_set in request["spec"]["podSets"]:
        name = pod_set["podTemplateRef"]["name"]
        spec = (await cluster.get("PodTemplate", name))["template"]["spec"]
        gpus = int(spec["containers"][0]["resources"]["requests"]["nvidia.com/gpu"])
        for index in range(pod_set["count"]):
            await cluster.create(node(f"{name}-{index}", gpus=gpus, labels=spec["nodeSelector"]))


async def test_a_gang_gets_all_its_nodes_once_the_api_and_the_rights_are_there(cluster):
    gangs = Gangs(cluster)
    await serve_queues(cluster)
    await grant(cluster)
    await cluster.create(yaml.safe_load((EXAMPLES / "autoscaling.yaml").read_text()))
    await cluster.create_all(gang("g", [8, 8, 4], settings={"queue": "research"}, **CONSTRAINTS))
    kubeconfig = await cluster.service_account_kubeconfig("muster")
    await cluster.start_muster("--no-leader-elect", kubeconfig=kubeconfig)
    await warned(cluster, "does not serve ProvisioningRequests")
    await gangs.waiting("g", "Unschedulable")

    await cluster.create(DEFINITION)
    try:
        report = await examine(Reader(cluster.client, cluster.namespace), None, cluster.namespace)
        assert any("create podtemplates" in each.objects for each in report.checks), report
        await warned(cluster, "may not watch ProvisioningRequests")
        await grant(cluster, "--set", "provisioningRequests=true")
        [request] = await eventually(lambda: cluster.list(REQUEST))
        name = request["metadata"]["name"]
        trying = {"type": "Provisioned", "status": "False", "reason": "CapacityIsNotFound"}
        conditions = [{"type": "Accepted", "status": "True"}, trying]
        status = {"status": {"conditions": conditions}}
        await cluster.patch(REQUEST, name, status, subresource="status")
        await gangs.waiting("g", "WaitingForAutoscaler", "CapacityIsNotFound")
        pods = [each["metadata"] for each in (await gangs.pods("g")).values()]
        assert {each["annotations"][CONSUMES] for each in pods} == {name}
        owners = {each["uid"] for each in request["metadata"]["ownerReferences"]}
        assert owners == {each["uid"] for each in pods}

        await buy_nodes(cluster, request)
        await gangs.bound("g", 3)

        async def nothing_is_left():
            assert await cluster.list(REQUEST) == await cluster.list("PodTemplate") == []

        await eventually_passes(nothing_is_left)
    finally:
        await cluster.force_delete(DEFINITION["kind"], DEFINITION["metadata"]["name"])
