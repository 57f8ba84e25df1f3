"""What the commands and the page say of a gang's sub-groups and later stages."""

from tests.support.core import Core
from tests.support.manifests import gang, node

BLOCKS = {"subgroup-size": "2", "subgroup-topology": "rack"}


def outline(core, name="g"):
    views = core.state.views
    return views.outline(views.gang_named(f"default/{name}"), with_holds=True)


def running(size, rack_of):
    nodes = [node(f"n{n}", labels={"zone": "z", "rack": rack_of(n)}) for n in range(size)]
    settings = BLOCKS | {"required-topology": "zone"}
    pods = (
        gang("g", [8], first=n, quorum=4, settings=settings, nodeName=f"n{n}") for n in range(size)
    )
    return [*nodes, *(each for [each] in pods)]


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
