"""The Lease, the probes and the watches go on while a plugin holds up the main loop."""

import re
import sys

import yaml

from tests.support.manifests import node, pod
from tests.support.outcomes import bound, placements
from tests.support.service import Service
from tests.support.waiting import eventually

CONFIG = {"tiers": [{"plugins": [{"name": "resources"}, {"name": "blocking"}]}]}


async def start_blocked(cluster, directory, stuck_seconds):
    """A leader whose plugin blocks until the returned file is removed."""
    gate, config = directory / "gate", directory / "config.yaml"
    gate.touch()
    config.write_text(yaml.safe_dump(CONFIG))
    muster = (sys.executable, "-m", "tests.support.blocking", gate, str(stuck_seconds))
    service = Service(
        cluster.plane.workspace, cluster.kubeconfig, "--config", config, muster=muster
    )
    cluster.programs.append(service.program)
    await service.ready()
    await cluster.create_all([node("n1"), pod("slow")])
    await eventually(lambda: "plugin is blocking" in service.log)
    return service, gate


async def lease(cluster):
    return (await cluster.get("Lease", "muster"))["spec"]


async def test_the_lease_the_probes_and_the_watches_outlast_a_blocking_plugin(cluster, tmp_path):
    service, gate = await start_blocked(cluster, tmp_path, stuck_seconds=120)
    before, renewals = await lease(cluster), set()

    async def renewed_past_the_deadline():
        for path in ("/healthz", "/readyz"):
            assert (await service.get(path))[0] == (await service.get(path, probe=True))[0] == 200
        renewals.add((await lease(cluster))["renewTime"])
        return len(renewals) > 6

    async def pods_watch_has_news():
        await cluster.create(pod(f"p{len(await cluster.list('Pod'))}"))
        _, text = await service.get("/metrics", probe=True)
        return float(re.search(r'silence_seconds\{resource="pods"\} (\S+)', text)[1]) < 8

    await eventually(renewed_past_the_deadline)
    await eventually(pods_watch_has_news)
    assert await placements(cluster) == {}

    gate.unlink()
    await bound(cluster, "slow", "p1")
    assert (await lease(cluster))["leaseTransitions"] == before["leaseTransitions"]
    assert "lost the Lease" not in service.log


async def test_a_leader_that_stays_stuck_fails_its_probe_and_gives_up_the_lease(cluster, tmp_path):
    service, gate = await start_blocked(cluster, tmp_path, stuck_seconds=6)
    before = await lease(cluster)

    async def vacant():
        return not (await lease(cluster)).get("holderIdentity")

    await eventually(vacant)
    assert (await service.get("/healthz", probe=True))[0] == 503

    gate.unlink()
    await bound(cluster, "slow")
    assert (await lease(cluster))["leaseTransitions"] > before["leaseTransitions"]
    assert (await service.get("/healthz", probe=True))[0] == 200
