"""What the commands say of device claims, on a real API server."""

from functools import partial

import yaml

from muster.kube import kinds
from tests.support import claims
from tests.support.asking import RBAC, account, asked, bound, examined
from tests.support.manifests import (
    node,
    pod,
    queued_job,
)

HOUR = {"muster.dev/max-runtime": "1h"}


async def test_every_command_knows_claimed_gpus(cluster, cli, monkeypatch):
    ns, one = cluster.namespace, claims.from_template("one")
    part = claims.card("gpu-1-mig-0", memory="20Gi", type="mig", profile="2g.20gb", parentUUID="U")
    wanted = {
        "one": claims.wanted(),
        "part": claims.wanted(of="mig.nvidia.com"),
        "picky": claims.wanted(1, claims.having("productName", "B200")),
    }
    await cluster.create_all(
        [
            node("n1", gpus=0),
            claims.resource_slice("n1", [claims.card("gpu-0", uuid="GPU-0"), part]),
            *claims.nvidia_classes(),
            *(claims.claim_template(*each) for each in wanted.items()),
            pod("old", annotations=HOUR, **one),
            *(pod(name, **claims.from_template(name)) for name in ("part", "picky")),
            pod("plain", 1),
        ]
    )
    cluster.start_controllers(["resourceclaim-controller"])
    await cluster.start_muster("--no-leader-elect")
    await bound(cluster, "old")
    await bound(cluster, "part")

    lines = [" ".join(line.split()) for line in (await cli("get", "gpus")).stdout.splitlines()]
    assert lines == [
        "DRA NODE CARD MODEL MEMORY FREE MIG HELD BY",
        f"n1 gpu-0 {claims.H100} 81gb 0% - {ns}/old",
        f"n1 gpu-1 {claims.H100} 81gb 0% 1x2g.20gb {ns}/part",
    ]
    [shown] = (await asked(cli, "get", "gpus", "-n", "default"))["nodes"]
    assert (shown["gpus"], shown["freeGpus"], shown["cards"]) == (2, 0, [])
    device = {"name": "gpu-1-mig-0", "profile": "2g.20gb", "share": 0.25, "claim": None, "pods": []}
    card = {"name": "gpu-1", "uuid": "U", "model": claims.H100, "memoryGb": 81, "free": 0}
    assert shown["claimableCards"][1] == card | {"devices": [device]}
    assert (await asked(cli, "get", "queues"))["queues"][0]["used"]["nvidia.com/gpu"] == "1.25"

    answer = await asked(cli, "explain", "picky")
    assert (answer["planned"], answer["suggestions"]) == (True, [])
    assert "productName == 'B200'" in answer["message"]

    async def what_if(manifest):
        command = "simulate", "--from-cluster", "-f", "-"
        [fate] = (await asked(partial(cli, stdin=yaml.dump(manifest)), *command))["pods"]
        assert fate["devices"] == ["gpu.nvidia.com/n1/gpu-0"]
        return fate["boundAtSeconds"]

    assert 3400 < await what_if(queued_job("job", "default", pod("", **one))) <= 3601
    assert await what_if(pod("old", **one)) == 0

    assert (await examined(cli, cluster))[1]["devices"] == ["ok: Claims can get devices on 1 node."]
    await cluster.create(claims.resource_slice("n1", [part]) | {"metadata": {"name": "again"}})
    await cluster.create(pod("lost", **claims.from_template("absent")))
    monkeypatch.setattr("muster.cli.doctor.devices._PATIENCE_SECONDS", -1)
    pool, lost = (await examined(cli, cluster))[1]["devices"]
    assert "of n1, given a pool that lists device gpu-1-mig-0 twice" in pool
    assert lost.endswith(f"ResourceClaimTemplate 'absent', which does not exist: {ns}/lost.")

    # As under the viewer's role of a chart that knew no claims.
    groups = ["", "batch", "policy", *(kind.group for kind in kinds.CUSTOM)]
    rules = [{"apiGroups": groups, "resources": ["*"], "verbs": ["get", "list"]}]
    role = {"apiVersion": f"{RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": ns}}
    await cluster.create(role | {"rules": rules})
    viewer = partial(cli, kubeconfig=await account(cluster, "viewer", "ClusterRole", ns))
    answer = await asked(viewer, "explain", "picky")
    *_, note = answer["notes"]  # Once the leader has published its place, a note gives the age.
    assert note == "No plan was made: you may not list deviceclasses.resource.k8s.io."
    assert answer["message"] == answer["reported"]["message"]
    assert (await asked(viewer, "explain", "plain"))["planned"]
    assert "you may not list deviceclasses" in (await viewer("get", "gpus")).stderr
    assert (await examined(viewer, cluster))[1]["devices"][0].startswith("unknown: Not checked")
