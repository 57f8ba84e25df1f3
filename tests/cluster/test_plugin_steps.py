"""A plugin's steps and pre-bind waits in the service, when they work and when they go wrong."""

import pytest

from tests.support.broken_plugins import FAULT, VERSION, entry_points
from tests.support.gangs import priority_class
from tests.support.manifests import gang, nodes, pod
from tests.support.outcomes import bound, placements, waiting
from tests.support.proxy import answer, relay
from tests.support.waiting import eventually


@pytest.fixture
async def service(cluster, proxy, tmp_path):
    await cluster.create_all(nodes(1, 8))
    config = {"tiers": [{"plugins": [{"name": "faulty"}]}]}
    env = entry_points(tmp_path)
    return await cluster.start_muster(config=config, env=env, kubeconfig=proxy.kubeconfig)


def gang_with(name, *faults):
    members = gang(name, [1] * len(faults))
    for member, fault in zip(members, faults, strict=True):
        member["metadata"]["annotations"] |= {FAULT: fault} if fault else {}
    return members


async def test_a_pre_bind_function_is_asked_again_when_any_object_appears(cluster, service):
    await cluster.create_all(gang_with("g", "wait", None))
    await waiting(cluster, "g-1", "Refused", "no PriorityClass go")
    await cluster.create(priority_class("go", 1))
    await bound(cluster, "g-0", "g-1")


async def test_a_step_that_cannot_be_written_fails_only_its_gang(cluster, service):
    await cluster.create_all(
        [*gang_with("a", None, "unregistered"), *gang_with("b", None, "write")]
    )
    await waiting(cluster, "a-0", "SchedulerError", "Plugin faulty failed: TypeError: Unregistered")
    await waiting(cluster, "b-0", "SchedulerError", "Plugin faulty failed: KeyError")
    await cluster.create(pod("other", 1))
    await bound(cluster, "other")
    assert list(await placements(cluster)) == ["other"]


async def label_for(cluster, fault):
    """Create a ConfigMap, and a pod whose step labels it."""
    created = await cluster.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "labelled"}}
    )
    version = created["metadata"]["resourceVersion"]
    await cluster.create(pod("p", 1, annotations={FAULT: fault, VERSION: version}))


async def labels(cluster):
    return (await cluster.get("ConfigMap", "labelled"))["metadata"].get("labels", {})


async def test_a_steps_second_patch_follows_its_first_and_stays_once_bound(cluster, service):
    await label_for(cluster, "none")
    await bound(cluster, "p")
    await cluster.create(pod("later", 1))
    await bound(cluster, "later")
    assert await labels(cluster) == {"first": "yes", "second": "yes"}


async def test_a_half_written_step_is_undone_even_if_the_undo_is_refused_once(
    cluster, proxy, service
):
    proxy.inject(answer(500), when=lambda call: b'"second":"yes"' in call.body)
    proxy.inject(answer(503), when=lambda call: b'"first":null' in call.body, times=1)
    await label_for(cluster, "none")
    await eventually(lambda: any(b'"second":null' in call.body for call in proxy.calls))
    assert (await labels(cluster), await placements(cluster)) == ({}, {})


async def test_an_undo_leaves_an_object_that_somebody_else_has_changed(cluster, proxy, service):
    async def change_first(call):
        await cluster.patch("ConfigMap", "labelled", {"data": {"by": "somebody else"}})
        return await relay(call)

    proxy.inject(change_first, when=lambda call: b'"second":"yes"' in call.body, times=1)
    await label_for(cluster, "none")
    # The next plan's step waits for the undo.
    await eventually(lambda: sum(b'"first":"yes"' in call.body for call in proxy.calls) > 1)
    assert sum(b'"first":null' in call.body for call in proxy.calls) == 1
    assert await labels(cluster) == {"first": "yes"}


async def test_an_undo_that_raises_stops_nothing(cluster, proxy, service):
    proxy.inject(answer(500), when=lambda call: b'"second":"yes"' in call.body)
    await label_for(cluster, "undo")
    await eventually(lambda: "undo failed" in service.log)
    await cluster.create(pod("other", 1))
    await bound(cluster, "other")
