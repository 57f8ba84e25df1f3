"""A DeviceTaintRule takes effect on the pools that it names, whenever it comes, changes or goes."""

import pytest

from tests.support.core import Core
from tests.support.manifests import nodes, pod
from tests.support.resource_api import (
    device,
    device_class,
    resource_claim,
    resource_slice,
    taint_rule,
    wanted,
)

HOT = {"key": "example.com/hot", "effect": "NoSchedule"}


def cluster_with(rule):
    slices = [resource_slice(name, [device("gpu-0")]) for name in ("n1", "n2")]
    core = Core(*nodes(2, 0), *slices, device_class("gpu"), device_class("hot"))
    core.add(rule)
    for name in "ab":
        claims = [{"name": "gpu", "resourceClaimName": name}]
        core.add(resource_claim(name, wanted()), pod(name, resourceClaims=claims))
    return core


def placed(core):
    return [core.objects["Pod", name]["spec"].get("nodeName") for name in "ab"]


@pytest.mark.parametrize("version", ["v1", "v1beta2", "v1alpha3"])
def test_a_rule_holds_until_it_is_deleted(version):
    rule = taint_rule("r", HOT, {"pool": "n1"}) | {"apiVersion": f"resource.k8s.io/{version}"}
    core = cluster_with(rule)
    assert placed(core) == ["n2", None]
    core.delete("DeviceTaintRule", "r")
    assert placed(core) == ["n2", "n1"]


def test_a_rule_that_moves_to_another_pool_frees_the_first():
    core = cluster_with(taint_rule("r", HOT, {"pool": "n1"}))
    core.patch("DeviceTaintRule", "r", {"spec": {"deviceSelector": {"pool": "n2"}}})
    assert placed(core) == ["n2", "n1"]


def test_a_rule_follows_its_class():
    core = cluster_with(taint_rule("r", HOT, {"deviceClassName": "hot"}))
    assert placed(core) == [None, None]
    core.patch("DeviceClass", "hot", {"spec": {"selectors": [{"cel": {"expression": "false"}}]}})
    assert set(placed(core)) == {"n1", "n2"}
