"""Decodes ResourceQuotas."""

import msgspec

from muster.model.quotas import ResourceQuota, resource_of
from muster.model.selectors import LabelSelector, Requirement
from muster.model.wire import Metadata, Quantities, Raw, Wire, read_resources


class _Expression(Wire, frozen=True):
    scope_name: str
    operator: str
    values: tuple[str, ...] = ()


class _ScopeSelector(Wire, frozen=True):
    match_expressions: tuple[_Expression, ...] = ()


class _Spec(Wire, frozen=True):
    hard: Quantities = {}
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = _ScopeSelector()


class _Status(Wire, frozen=True):
    used: Quantities = {}


class _Quota(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


def read_resource_quota(raw: Raw) -> ResourceQuota:
    wire = msgspec.json.decode(raw, type=_Quota)
    spec = wire.spec
    requirements = [Requirement(scope, "Exists") for scope in spec.scopes]
    for each in spec.scope_selector.match_expressions:
        requirements.append(Requirement(each.scope_name, each.operator, each.values))
    selector = LabelSelector(tuple(requirements))
    return ResourceQuota(wire.metadata.key, _read(spec.hard), _read(wire.status.used), selector)


def _read(quantities: Quantities) -> dict[str, int]:
    """Each quantity in the unit of the resource that it bounds. Zeros are kept: they are bounds."""
    return {
        name: sum(read_resources({resource_of(name): quantity}).values())
        for name, quantity in quantities.items()
    }
