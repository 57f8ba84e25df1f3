"""Asks the commands, through the fixture `cli`, and sets up what they read."""

import json

from tests.support.gangs import condition_of
from tests.support.waiting import eventually

RBAC = "rbac.authorization.k8s.io"


async def asked(cli, *args, **options):
    result = await cli(*args, "-o", "json", **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


async def examined(cli, cluster, **options):
    """The status, and each check's findings."""
    result = await cli(
        "doctor", "--scheduler-namespace", cluster.namespace, "-o", "json", **options
    )
    report, findings = json.loads(result.stdout), {}
    assert result.returncode == (0 if report["healthy"] else 1)
    for each in report["checks"]:
        findings.setdefault(each["check"], []).append(f"{each['status']}: {each['message']}")
    return result.returncode, findings


async def told(cluster, name):
    async def reason():
        return condition_of(await cluster.get("Pod", name), "PodScheduled").get("reason")

    return await eventually(reason)


async def bound(cluster, name):
    async def node_name():
        return (await cluster.get("Pod", name))["spec"].get("nodeName")

    return await eventually(node_name)


async def account(cluster, name, kind, role, *, scope=None):
    """The kubeconfig of a new account, once it has a role that lets it list pods."""
    await cluster.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
    await cluster.create(
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": f"{scope or kind}Binding",
            "metadata": {"name": f"{cluster.namespace}-{name}"},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": cluster.namespace}],
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": role},
        }
    )
    user = f"system:serviceaccount:{cluster.namespace}:{name}"

    async def in_force():
        answer = await cluster.kubectl("auth", "can-i", "list", "pods", "--as", user, check=False)
        return answer.returncode == 0

    await eventually(in_force)
    return await cluster.service_account_kubeconfig(name)


def config_map(name, **documents):
    data = {key: json.dumps(each) for key, each in documents.items()}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
