"""A gang of blocks is admitted, and told what it lacks, block by block."""

from muster.model.causes import Reason
from tests.support.core import Core
from tests.support.manifests import gang, nodes, queue

BLOCKS = {"subgroup-size": "4"}


def ranks(first, last, **settings):
    return gang("g", [1] * (last - first + 1), quorum=4, first=first, settings=BLOCKS | settings)


def test_a_limit_admits_whole_blocks_in_the_order_of_their_ranks():
    core = Core(*nodes(4, 8), queue("a", limit=11), *ranks(0, 15, queue="a"))
    assert set(core.bound) == {f"g-{rank}" for rank in range(8)}
    assert core.cause("g-8").reason is Reason.WAITING_FOR_QUOTA
    core.patch("Queue", "a", {"spec": {"limit": {"nvidia.com/gpu": "15"}}})
    assert set(core.bound) == {f"g-{rank}" for rank in range(12)}


def test_a_block_that_lacks_members_waits_beside_those_that_run():
    core = Core(*nodes(4, 8), *ranks(0, 5))
    assert set(core.bound) == {f"g-{rank}" for rank in range(4)}
    assert "2 more in the sub-group 'ranks 4-7" in core.cause("g-5").message
    core.add(*ranks(6, 6))
    assert "1 more in the sub-group" in core.cause("g-6").message
    core.add(*ranks(7, 8))
    assert set(core.bound) == {f"g-{rank}" for rank in range(8)}
    assert core.cause("g-8").reason is Reason.WAITING_FOR_MEMBERS


def test_members_of_several_blocks_do_not_add_up_to_one():
    core = Core(*nodes(4, 8), *ranks(2, 5))
    assert not core.bound
    assert core.cause("g-2").reason is Reason.WAITING_FOR_MEMBERS


def test_a_topology_for_blocks_is_not_ignored_where_there_are_none():
    core = Core(*nodes(1, 8), *gang("g", [1, 1], settings={"subgroup-topology": "rack"}))
    assert not core.bound
    assert "needs muster.dev/subgroup-size" in core.cause("g-0").message
