"""What a new leader does to be sure of the last one's binds, against a real API server."""

from types import SimpleNamespace

import anyio
import pytest

from muster.kube.lease import Lease
from muster.runtime.election import Election
from tests.support.claims import claim, device_nodes, nvidia_classes, sharing
from tests.support.manifests import node, pod
from tests.support.outcomes import bound, placements, waiting
from tests.support.proxy import hang
from tests.support.waiting import eventually

HANDOVER = "muster.dev/handover"


class Parts:
    """Stands in for all that an election calls, and records what it asks of the informers."""

    def __init__(self, lease, *, sure=True):
        self.asked, self.led, self.listed = [], anyio.Event(), anyio.Event()
        self.stuck, self.pod_version = False, "42"
        self.state = SimpleNamespace(has_seen_own_writes=sure)
        self.election = Election(lease, "me", self, self, self, self, self)

    def start_from(self, version):
        self.asked.append(("list", version))

    async def catch_up(self, version):
        self.asked.append(("catch up", version))

    async def synced(self):
        await self.listed.wait()

    async def call(self, function, *arguments):
        return await function(*arguments)

    async def apply(self, *events):
        if events:
            self.led.set()

    async def load(self):
        pass

    begin_term = load


def candidate(cluster, identity):
    return Lease(cluster.client, cluster.namespace, "muster", identity, retry_seconds=0.1)


async def term(cluster, ending):
    """Another replica leads, and stops."""
    lease = candidate(cluster, "other")
    await lease.acquire()
    if ending != "no handover":
        await Parts(lease, sure=ending == "clean").election.hand_over()
    await lease.release()


@pytest.mark.parametrize(
    ("before_look", "after_look", "asked"),
    [
        ([], [], [("list", "")]),
        (["clean"], [], [("list", "42")]),
        (["binds unseen"], [], [("list", "")]),
        (["clean", "no handover"], [], [("list", "")]),
        ([], ["clean"], [("list", ""), ("catch up", "42")]),
        (["clean"], ["no handover"], [("list", "42"), ("catch up", "")]),
    ],
)
async def test_only_a_term_that_came_after_the_look_needs_catching_up(
    cluster, before_look, after_look, asked
):
    parts = Parts(candidate(cluster, "me"))
    for ending in before_look:
        await term(cluster, ending)
    await parts.election.look()
    for ending in after_look:
        await term(cluster, ending)

    parts.listed.set()
    cluster.background(parts.election.run())

    await eventually(parts.led.is_set)
    assert parts.asked == asked


async def test_a_term_that_was_under_way_at_the_look_needs_catching_up(cluster):
    other, parts = candidate(cluster, "other"), Parts(candidate(cluster, "me"))
    await other.acquire()
    await parts.election.look()
    await other.release()

    parts.listed.set()
    cluster.background(parts.election.run())

    await eventually(parts.led.is_set)
    assert parts.asked == [("catch up", "")]


async def test_a_standby_with_stalled_watches_still_counts_the_last_leaders_binds(cluster, proxy):
    def stall(plural):
        return proxy.inject(
            hang, when=lambda call: call.is_watch and call.path.endswith(plural), times=1
        )

    devices = [*device_nodes(1, 1, first=2), *nvidia_classes(), claim("a"), claim("b")]
    await cluster.create_all([node("n1", gpus=1), *devices])
    leader = await cluster.start_muster()
    stalled = stall("/pods"), stall("/resourceclaims")
    await cluster.start_muster(kubeconfig=proxy.kubeconfig)
    await eventually(lambda: all(each.hits for each in stalled))
    await cluster.create_all([pod("first", 1), pod("second", 2), pod("a", **sharing("a"))])
    await bound(cluster, "first", "a")
    await waiting(cluster, "second", "Unschedulable")

    assert await leader.terminate() == 0
    assert HANDOVER in (await cluster.get("Lease", "muster"))["metadata"]["annotations"]

    await cluster.create_all([pod("b", **sharing("b")), pod("third", gpus=1)])
    await waiting(cluster, "third", "Unschedulable", "Insufficient nvidia.com/gpu")
    assert (await placements(cluster)).keys() == {"first", "a"}
    await waiting(cluster, "b", "Unschedulable")
