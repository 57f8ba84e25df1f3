"""What one of an owner's templates states, and its other templates do not."""

from itertools import permutations

import pytest

from muster.model.causes import Reason
from tests.support.manifests import node, nodes, pod, queue
from tests.support.operators import (
    IN_ORDER,
    job_set,
    kubeflow_job,
    lws,
    ray_cluster,
    ray_group,
    role,
)
from tests.support.owned import (
    JOB_SET,
    cluster,
    group_of,
    jobs_of,
    ray_head,
    ray_workers,
    replicas_of,
)

BLOCKS = {"muster.dev/subgroup-size": "2", "muster.dev/subgroup-topology": "rack"}


def racks(*sizes):
    return [
        node(f"{rack}-{at}", gpus=1, labels={"rack": rack})
        for rack, size in zip("xyz", sizes, strict=False)
        for at in range(size)
    ]


def racks_of(core, prefix):
    return "".join(at[0] for name, at in sorted(core.bound.items()) if name.startswith(prefix))


def with_driver(workers, options=IN_ORDER, **template):
    return job_set(
        "j", role("d", 1, pod("")), role("w", workers, pod("", 1, **template)), **options
    )


def to_own_role(kind, key):
    selector = {"matchLabels": {f"{JOB_SET}replicatedjob-name": "w"}}
    term = {"topologyKey": key, "labelSelector": selector}
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


@pytest.mark.parametrize("options", [IN_ORDER, {}], ids=["staged", "at once"])
@pytest.mark.parametrize(
    ("workers", "template", "places"),
    [
        (4, {"annotations": BLOCKS}, ("yyzz", "zzyy")),
        (3, {"annotations": {"muster.dev/required-topology": "rack"}}, ("yyy",)),
        (3, {"affinity": to_own_role("podAffinity", "rack")}, ("yyy",)),
        (
            3,
            {"affinity": to_own_role("podAntiAffinity", "rack")},
            [*map("".join, permutations("xyz"))],
        ),
    ],
    ids=["blocks", "topology", "affinity", "anti-affinity"],
)
def test_the_workers_get_the_places_that_only_they_ask_for(options, workers, template, places):
    made = with_driver(workers, options, **template)
    core = cluster(*racks(1, 3, 2), made, *jobs_of(made, "d"))
    core.add(*(pod(f"rival-{at}", 1) for at in range(6 if options else 0)))
    core.add(*jobs_of(made, "w"))
    found = racks_of(core, "j-w")
    assert found in places


def test_the_queue_of_a_later_stage_is_the_gang_s_from_the_start():
    made = with_driver(2, labels={"muster.dev/queue": "team"})
    core = cluster(*nodes(2, 1), queue("team", limit=1), made, *jobs_of(made, "d"))
    assert core.cause("j-d-0-0").reason is Reason.WAITING_FOR_QUOTA


def test_an_elastic_job_with_a_master_keeps_its_blocks():
    counts, policy = {"Master": 1, "Worker": 8}, {"minReplicas": 5}
    made = kubeflow_job("PyTorchJob", "k", counts, annotations=BLOCKS, elasticPolicy=policy)
    core = cluster(*racks(3, 3, 1), made, *replicas_of(made))
    assert racks_of(core, "k-worker") in ("xxyy", "yyxx")


def test_each_ray_replica_of_several_hosts_shares_a_domain():
    keys = {"muster.dev/subgroup-topology": "rack"}
    made = ray_cluster("r", ray_group("a", 2, numOfHosts=2), annotations=keys)
    core = cluster(*racks(1, 3, 2), made, ray_head(made), *ray_workers(made, "a"))
    assert racks_of(core, "a-") in ("yyzz", "zzyy")


def test_the_generated_name_of_a_ray_worker_is_no_rank():
    made = ray_cluster("r", ray_group("a", 2), annotations=BLOCKS)
    core = cluster(*racks(2), made, ray_head(made), *ray_workers(made, "a"))
    assert "needs ranks" in core.cause("r-head").message


def test_the_workers_of_a_group_fill_their_blocks_without_the_leader():
    made = lws(
        "s", 1, 5, pod("", 1, annotations=BLOCKS), leader=pod(""), startupPolicy="LeaderReady"
    )
    core = cluster(*racks(1, 3, 2), made, *group_of(made, 0, [0]))
    core.add(*group_of(made, 0, range(1, 5)))
    assert racks_of(core, "s-0-") in ("yyzz", "zzyy")


def test_a_quorum_below_the_whole_keeps_a_pod_of_each_role():
    policy = {"schedulingPolicy": {"minAvailable": 3}}
    job = kubeflow_job("TFJob", "t", {"PS": 2, "Worker": 4}, runPolicy=policy)
    core = cluster(*nodes(3, 1), job, *replicas_of(job, "worker"))
    assert not core.bound
    core.add(*replicas_of(job, "ps"))
    assert {name.split("-")[1] for name in core.bound} == {"ps", "worker"}
