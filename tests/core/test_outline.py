"""What the commands and the page say of a gang's sub-groups and later stages."""

from tests.support.core import Core
from tests.support.manifests import gang, node, nodes, pod
from tests.support.operators import IN_ORDER, job_set, role
from tests.support.owned import cluster, jobs_of

BLOCKS = {"subgroup-size": "2", "subgroup-topology": "rack"}


def outline(core, name="g"):
    views = core.state.views
    return views.outline(views.gang_named(f"default/{name}"), with_holds=True)


def running(size, rack_of):
    racks = [node(f"n{n}", labels={"zone": "z", "rack": rack_of(n)}) for n in range(size)]
    settings = BLOCKS | {"required-topology": "zone"}
    pods = (
        gang("g", [8], first=n, quorum=4, settings=settings, nodeName=f"n{n}") for n in range(size)
    )
    return [*racks, *(each for [each] in pods)]


def test_each_block_has_its_members_and_its_domain():
    core = Core(*running(4, lambda n: f"r{n // 2}"), *gang("g", [8], first=4, settings=BLOCKS))
    assert outline(core).tree_lines() == [
        (0, "The gang: needs 4 pods in 2 of 3 sub-groups; 4 bound, 1 pending, in zone z"),
        (1, "ranks 0-1 of g: needs 2 pods; 2 bound, in rack r0"),
        (1, "ranks 2-3 of g: needs 2 pods; 2 bound, in rack r1"),
        (1, "ranks 4-5 of g: needs 2 pods; 1 pending"),
    ]


def test_many_blocks_that_are_alike_take_one_line():
    found = outline(Core(*running(255, lambda n: f"r{n // 8}")))
    assert len(found.tree.subgroups) == 128
    assert [text for _, text in found.tree_lines()[1:]] == [
        "127 sub-groups (ranks 0-1 of g, ranks 2-3 of g, ranks 4-5 of g and 124 more): each needs "
        "2 pods; 2 bound, in 32 of rack: r0, r1, r2 and 29 more",
        "ranks 254-255 of g: needs 2 pods; 1 bound, in rack r31",
    ]


def test_a_gang_with_neither_has_no_lines():
    found = outline(Core(*gang("g", [1, 1])))
    assert (found.stage_lines(), found.tree_lines()) == ([], [])


def test_a_later_stage_has_its_nodes_for_as_long_as_they_are_held():
    job = job_set("g", role("driver", 1, pod("", 8)), role("workers", 2, pod("", 8)), **IN_ORDER)
    core = cluster(*nodes(3, 8), job, *jobs_of(job, "driver"))
    first, second = sorted({"n1", "n2", "n3"} - {*core.bound.values()})
    assert outline(core).stage_lines() == [
        f"workers: 2 pods yet to be created. Room is held on {first}, {second} until "
        "2023-11-14T23:13:20Z."
    ]
    core.wait(3600)
    assert outline(core).stage_lines() == ["workers: 2 pods yet to be created. No room is held."]
    core.add(*jobs_of(job, "workers"))
    assert outline(core).stage_lines() == []
