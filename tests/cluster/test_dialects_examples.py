"""The examples of docs/migration.md, and the calls that the job operators there would make."""

from pathlib import Path

from tests.support.gangs import kind_of
from tests.support.manifests import member_of, node, nodes, pod, pod_group

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
FOLDERS = ["muster", "koordinator", "scheduler-plugins", "volcano"]
JOBS = ["train", "annotated", "labelled", "grouped", "coscheduled", "workers"]
POD_GROUPS = {"koordinator": "grouped", "scheduler-plugins": "coscheduled", "volcano": "workers"}


async def test_each_dialects_example_starts_whole(cluster, gangs):
    cluster.start_controllers()
    cluster.start_kubelet()
    await gangs.add_nodes(nodes(1, 1))
    await cluster.kubectl("apply", *(f"--filename={EXAMPLES / folder}" for folder in FOLDERS))
    for job in JOBS:
        await gangs.waiting(job, "Unschedulable")

    await cluster.create(node("n2", gpus=2 * len(JOBS) - 1))
    for job in JOBS:
        await gangs.bound(job, 2)
    for dialect, name in POD_GROUPS.items():
        await gangs.status(dialect, name, phase="Running", running=2)


async def test_min_resources_in_a_quotas_spelling_holds_whole_cores(cluster, gangs):
    amounts = {"cpu": "2", "requests.cpu": "2", "limits.cpu": "4", "pods": "2", "count/pods": "2"}
    member = {"requests": {"cpu": 1}, **member_of("volcano", "g")}
    await gangs.add_nodes([node("n1", cpu="2")])
    await cluster.create_all(
        [pod_group("volcano", "g", 1, minResources=amounts), pod("g", **member)]
    )
    await gangs.bound("g", 1)

    await cluster.create(pod("lone", requests={"cpu": 1}))
    await gangs.waiting("lone", "Unschedulable")


async def test_a_quorum_that_is_rewritten_as_a_ray_cluster_scales(cluster, gangs):
    async def resize(quorum):
        await cluster.patch(kind_of("volcano"), "ray", {"spec": {"minMember": quorum}})

    def member(name, gpus):
        return pod(f"ray-{name}", gpus, scheduler="volcano", **member_of("volcano", "ray"))

    await gangs.add_nodes(nodes(1, 2))
    born = pod_group("volcano", "ray", 2) | {"status": {"phase": "Pending"}}
    await cluster.create_all([born, member("head", 0), member("a", 1)])
    await gangs.status("volcano", "ray", phase="Running")

    await resize(3)
    await gangs.status("volcano", "ray", phase="Inqueue")
    await cluster.create(member("b", 1))
    await gangs.status("volcano", "ray", phase="Running")

    await resize(0)
    await gangs.caught_up()
    await gangs.bound("ray", 3)
