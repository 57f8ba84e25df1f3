"""Upgrades from a released `muster` to this tree's on a real API server, and rolls back.

    python -m tests.compat.upgrade PATH_TO_RELEASED_MUSTER

Each version takes the Lease from the last while gangs run and wait. It must evict nothing, report
the same use of every queue, and start what waits in order.
"""

import re
import sys
from pathlib import Path

import anyio

from muster.sandbox.control_plane import control_plane
from tests.compat.scene import QUEUE, on, serve_definitions
from tests.support.cluster import open_cluster
from tests.support.gangs import Gangs, condition_of, priority_class
from tests.support.manifests import (
    gang,
    member_of,
    node,
    pod,
    pod_group,
    queue,
    queued_job,
    slice_of,
    sliced_node,
)
from tests.support.service import MUSTER, Service
from tests.support.waiting import eventually, eventually_passes

REPAIR_SECONDS = 2
# Each takes all of the node "contended", or all of the queue "batch", in this order.
GANGS = ("running", "urgent", "older", "newer")
JOBS = ("first", "second", "third", "fourth")


class Rollout:
    def __init__(self, cluster):
        self.cluster = cluster
        self.gangs = Gangs(cluster)
        self.leader = None
        self.turn = 0  # The index of the gang, and of the Job, that runs now.
        self.ended = set()  # The pods that this script has ended.
        self.seen_running = set()

    async def hand_over_to(self, program):
        """As a Deployment does it: the new replica is ready before the old one is stopped."""
        workspace, kubeconfig = self.cluster.plane.workspace, self.cluster.kubeconfig
        successor = Service(workspace, kubeconfig, muster=[program])
        self.cluster.programs.append(successor.program)
        await successor.ready()
        if self.leader:
            await self.check_nothing_was_evicted()
            assert await self.leader.terminate() == 0
        self.leader = successor
        await eventually(lambda: self.metric("muster_leader"))

    async def metric(self, name):
        _, text = await self.leader.get("/metrics")
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)))

    async def fill(self):
        cluster, gangs = self.cluster, self.gangs
        repaired = {"repair_timeout": f"{REPAIR_SECONDS}s"}
        grouped = on("steady", "research", **repaired)
        grouped["labels"] |= member_of("scheduler-plugins", "grouped")["labels"]
        await cluster.create_all(
            [
                *(node("steady"), node("contended", gpus=2), node("jobs"), sliced_node("sliced")),
                *(queue("research", guarantee=2), queue("product", guarantee=2)),
                queue("batch", limit=2),
                priority_class("polite", 100) | {"preemptionPolicy": "Never"},
                pod_group("scheduler-plugins", "grouped", 2),
                *(pod(f"grouped-{n}", 1, **grouped) for n in range(2)),
                *gang("steady", [1, 1], **on("steady", "research", **repaired)),
                *gang("shrinking", [1, 1, 1], **on("steady", "research")),
                *gang("sliced", [0, 0], requests=slice_of(4), **on("sliced", **repaired)),
                *gang("running", [1, 1], **on("contended", "product")),
            ]
        )
        for name, count in {"grouped": 2, "steady": 2, "shrinking": 3, "sliced": 2}.items():
            await gangs.bound(name, count)
        await gangs.bound("running", 2)
        for name, job in zip(("older", "newer", "urgent", None), JOBS, strict=True):
            if name:
                rank = {"priorityClassName": "polite"} if name == "urgent" else {}
                await cluster.create_all(gang(name, [1, 1], **on("contended", "product"), **rank))
            template = pod("", 1, **on("jobs", pod_group=job, **repaired))
            await cluster.create(queued_job(job, "batch", template, 2))
            await anyio.sleep(1.1)  # Creation times are in whole seconds.
        await self.check_whose_turn_it_is()

    async def check_whose_turn_it_is(self):
        await self.gangs.bound(GANGS[self.turn], 2)
        await self.gangs.bound(JOBS[self.turn], 2)
        await self.gangs.caught_up()
        for name in GANGS[self.turn + 1 :]:
            await self.gangs.waiting(name, "Unschedulable")
        for name in JOBS[self.turn + 1 :]:
            assert (await self.cluster.get("Job", name))["spec"]["suspend"], f"{name} was resumed"

    async def next_turn(self):
        job = JOBS[self.turn]
        for prefix in (GANGS[self.turn], job):
            await self.succeed(*await self.gangs.pods(prefix))

        async def complete():
            return condition_of(await self.cluster.get("Job", job), "Complete")

        await eventually(complete)
        self.turn += 1
        await self.check_whose_turn_it_is()
        print(f"  the gang {GANGS[self.turn]} and the Job {JOBS[self.turn]} started in their turn")

    async def succeed(self, *names):
        for name in names:
            self.ended.add(name)
            await self.cluster.set_phase(name, "Succeeded")

    async def collect_a_member(self, name):
        await self.succeed(name)
        await self.gangs.caught_up()
        await self.cluster.force_delete("Pod", name)

    async def replace_a_member(self, name, index):
        """Leaves the gang with members that different versions have bound."""
        self.ended.add(name)
        where = on("steady", "research", repair_timeout=f"{REPAIR_SECONDS}s")
        replacement = gang("steady", [1], quorum=2, first=index, **where)
        await self.cluster.create_all(replacement)
        await self.gangs.bound(f"steady-{index}", 1)
        await self.cluster.force_delete("Pod", name)

    async def check_nothing_was_evicted(self):
        await anyio.sleep(2 * REPAIR_SECONDS)  # A gang that looked damaged would be released.
        await self.gangs.caught_up()
        running = {
            each["metadata"]["name"]
            for each in await self.cluster.list("Pod")
            if "nodeName" in each["spec"] and "deletionTimestamp" not in each["metadata"]
        }
        assert not (lost := self.seen_running - self.ended - running), f"evicted: {lost}"
        assert await self.metric("muster_evictions_total") == 0
        self.seen_running |= running

    async def queues(self):
        return {each["metadata"]["name"]: each["status"] for each in await self.cluster.list(QUEUE)}

    async def switch(self, title, program):
        print(title)
        await self.check_nothing_was_evicted()
        before = await self.queues()
        await self.hand_over_to(program)
        await self.check_nothing_was_evicted()
        print(f"  all {len(self.seen_running - self.ended)} running pods were left alone")

        async def same_use():
            assert await self.queues() == before

        await eventually_passes(same_use)
        await self.check_whose_turn_it_is()
        print("  every Queue has the same status, and what waited still waits")


async def _run(plane, release):
    async with open_cluster(plane) as cluster:
        await serve_definitions(cluster, ["scheduler-plugins"])
        cluster.start_controllers(["job"])
        cluster.start_kubelet()
        rollout = Rollout(cluster)
        print("Starting the release")
        await rollout.hand_over_to(release)
        await rollout.fill()

        await rollout.switch("Upgrading", MUSTER)
        await rollout.next_turn()
        await rollout.replace_a_member("steady-0", 2)
        await rollout.collect_a_member("shrinking-0")

        await rollout.switch("Rolling back", release)
        await rollout.next_turn()
        await rollout.replace_a_member("steady-1", 3)

        await rollout.switch("Upgrading again", MUSTER)
        await rollout.next_turn()
        await rollout.check_nothing_was_evicted()
        for program in cluster.programs:
            program.kill()
        cluster.programs.clear()  # Their logs are printed only after a failure.
    print("Passed")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with control_plane() as plane:
        anyio.run(_run, plane, Path(sys.argv[1]).absolute())
