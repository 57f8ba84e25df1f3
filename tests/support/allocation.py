"""Drives the device allocator with manifests."""

from functools import partial

from msgspec.json import encode

from muster.kube.wire.nodes import read_node
from muster_plugins.devices import decoders
from muster_plugins.devices.allocator import allocate
from muster_plugins.devices.entries import Taken
from muster_plugins.devices.needs import Shortage, needs_of
from muster_plugins.devices.pools import Inventory, Pool
from muster_plugins.devices.status import allocation_status
from muster_plugins.devices.taint_rules import with_taints
from tests.support.manifests import node
from tests.support.resource_api import device_class


def inventory_of(slices, on=None, amend=None):
    pools = {}
    for each in map(decoders.read_slice, map(encode, slices)):
        pools.setdefault(each.pool, []).append(each)
    found = read_node(encode(on or node("n1")))
    return Inventory(found, [Pool(each, amend) for each in pools.values()])


def needs_for(claims, classes=None):
    specs = [decoders.read_claim(encode(each)).spec for each in claims]
    return needs_of(specs, _by_name(classes))


def allocated(claims, slices, *, classes=None, residents=(), on=None, rules=()):
    """The claims with their status, or a Shortage."""
    read_rules = [decoders.read_taint_rule(encode(each)) for each in rules]
    amend = partial(with_taints, read_rules, _by_name(classes))
    others = [decoders.read_claim(encode(each)) for each in residents]
    taken = Taken().plus((each.key, each.allocation) for each in others)
    found = allocate(needs_for(claims, classes), inventory_of(slices, on, amend), taken)
    if isinstance(found, Shortage):
        return found
    written = []
    for claim, allocation in zip(claims, found, strict=True):
        status = allocation_status(decoders.read_claim(encode(claim)), allocation)
        written.append(claim | {"status": {"allocation": status}})
        assert decoders.read_claim(encode(written[-1])).allocation == allocation
    return written


def results_of(claim):
    return claim["status"]["allocation"]["devices"].get("results", [])


def allocated_in(case, claims=None):
    return allocated(
        claims or case.claims,
        case.slices,
        classes=[case.device_class],
        residents=filter(None, [case.resident]),
        on=case.node,
        rules=case.taint_rules,
    )


def _by_name(classes):
    known = [decoders.read_class(encode(each)) for each in classes or [device_class("gpu")]]
    return {each.key: each for each in known}.get
