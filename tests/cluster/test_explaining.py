"""What `kubectl describe pod` alone tells the owner of a waiting gang, and gangs in racks."""

import pytest

from muster.model.causes import Reason
from tests.support.command import ROOT
from tests.support.manifests import gang, node, nodes, pod
from tests.support.outcomes import bound, events, waiting


@pytest.mark.usefixtures("gangs")
async def test_fragmentation_is_named(cluster):
    await cluster.create_all(nodes(2, 2))
    await cluster.create_all([pod(name, 1, nodeName=name) for name in ("n1", "n2")])
    await cluster.create(pod("p", 2))
    words = "2 nvidia.com/gpu are free, but at most 1 on any node"
    await waiting(cluster, "p", "Unschedulable", words)
    await events(cluster, "p", "FailedScheduling")
    assert "Insufficient nvidia.com/gpu" in (await cluster.kubectl("describe", "pod", "p")).stdout


@pytest.mark.usefixtures("gangs")
async def test_a_gang_takes_the_rack_that_has_room_for_all_of_it(cluster):
    names = "x1", "x2", "y1", "y2"
    await cluster.create_all([node(name, labels={"rack": name[0]}) for name in names])
    await cluster.create(pod("busy", 8, nodeName="x1"))
    settings = {"required-topology": "rack"}
    await cluster.create_all(gang("g", [8, 8], settings=settings))
    assert sorted(await bound(cluster, "g-0", "g-1")) == ["y1", "y2"]


def test_the_troubleshooting_page_covers_every_reason():
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in page] == []
