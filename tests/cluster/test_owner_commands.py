"""The commands and the chart's rights, for gangs from owners on a real API server."""

import json

from muster.cli.doctor.checks import examine
from muster.cli.explain.diagnosis import diagnose
from muster.cli.get.gangs import list_gangs
from muster.cli.what_if import WhatIfOptions, simulate_on_copy
from muster.kube.reading import Reader
from muster.sandbox.definitions import minimal_definition
from tests.support.command import ROOT
from tests.support.gangs import Gangs
from tests.support.manifests import nodes
from tests.support.operators import kubeflow_job
from tests.support.owned import replicas_of

DEFINITION = minimal_definition("kubeflow.org/v1", "PyTorchJob", namespaced=True)


async def grant(cluster, *values):
    chart = (ROOT / "charts/muster", "-n", cluster.namespace, *values)
    rbac = await cluster.helm("template", "muster", *chart, "--show-only", "templates/rbac.yaml")
    await cluster.kubectl("apply", "-f", "-", stdin=rbac.stdout)


async def test_the_commands_follow_the_flag_and_the_chart_grants_its_rights(cluster, tmp_path):
    gangs, home = Gangs(cluster), cluster.namespace

    def reader():
        return Reader(cluster.client, home)

    async def findings(check):
        return [
            each for each in (await examine(reader(), home, home)).checks if each.check == check
        ]

    # An earlier test's scheduler may have published that it makes gangs from owners.
    await cluster.force_delete_all("ConfigMap", fieldSelector="metadata.name=muster-schedulers")
    await grant(cluster)
    kubeconfig = await cluster.service_account_kubeconfig("muster")
    if not await cluster.get(DEFINITION["kind"], DEFINITION["metadata"]["name"]):
        await cluster.create(DEFINITION)
    job = await cluster.create(kubeflow_job("PyTorchJob", "k", {"Worker": 3}))
    await cluster.create_all(replicas_of(job))
    service = await cluster.start_muster("--no-leader-elect", kubeconfig=kubeconfig)
    await gangs.waiting("k", "Unschedulable")
    (suggestion,) = await findings("owners")
    assert suggestion.objects == [f"PyTorchJob {home}/k"]
    assert (await list_gangs(reader(), home, all_namespaces=False)).gangs == []
    service.kill()

    await cluster.start_muster("--no-leader-elect", "--gangs-from-owners", kubeconfig=kubeconfig)
    await gangs.waiting("k", "WaitingForPodGroup", "list and watch pytorchjobs.kubeflow.org")
    await cluster.create_all(nodes(2, 1))
    assert await findings("owners") == []
    assert any("patch pytorchjobs.kubeflow.org" in each.objects for each in await findings("rbac"))
    await grant(cluster, "--set", "gangsFromOwners=true")
    assert {each.status for each in await findings("rbac")} == {"ok"}

    (gang,) = (await list_gangs(reader(), home, all_namespaces=False)).gangs
    assert (gang.name, gang.dialect, gang.quorum, gang.pending) == ("k", "owner", 3, 3)
    answer = await diagnose(reader(), "k", home, home, 30)
    assert (answer.gang, answer.reason) == ("k", "Unschedulable")
    changes = [change for each in answer.suggestions for change in each.changes]
    assert {each.action for each in changes} == {"AddRoom", "AddNodes"}  # It states no min-member.

    (path := tmp_path / "job.json").write_text(
        json.dumps(kubeflow_job("PyTorchJob", "new", {"Worker": 4}))
    )
    report = await simulate_on_copy(reader(), WhatIfOptions([path], home, None, [], home, 30))
    assert [each.node for each in report.pods] == [None] * 4
