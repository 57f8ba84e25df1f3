"""The kinds of `resource.k8s.io` that the plugin watches. Muster goes on without any of them."""

from functools import partial

from muster.framework import Catalog, Change, WatchedKind
from muster.model.catalog import KindAccess
from muster_plugins.devices import decoders
from muster_plugins.devices.entries import (
    API_VERSION,
    DeviceClass,
    DeviceTaintRule,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
)

_GROUP = API_VERSION.partition("/")[0]

# The amender says exactly what each change concerns, so none wakes anything by itself.
_kind = partial(WatchedKind, change=Change.NONE, optional=True)

_NEEDED = (
    _kind(API_VERSION, "DeviceClass", "deviceclasses", DeviceClass, decoders.read_class),
    _kind(API_VERSION, "ResourceSlice", "resourceslices", ResourceSlice, decoders.read_slice),
    _kind(
        API_VERSION,
        "ResourceClaim",
        "resourceclaims",
        ResourceClaim,
        decoders.read_claim,
        namespaced=True,
        rights=("patch", "patch status", "patch binding"),
    ),
    _kind(
        API_VERSION,
        "ResourceClaimTemplate",
        "resourceclaimtemplates",
        ResourceClaimTemplate,
        decoders.read_template,
        namespaced=True,
    ),
)
KINDS = (
    *_NEEDED,
    _kind(
        API_VERSION,
        "DeviceTaintRule",
        "devicetaintrules",
        DeviceTaintRule,
        decoders.read_taint_rule,
        other_versions=(f"{_GROUP}/v1beta2", f"{_GROUP}/v1alpha3"),
    ),
)


def unreadable(catalog: Catalog) -> str:
    """Why no claim can be allocated, as part of a sentence. Empty if all kinds are watched."""
    for kind in KINDS:
        access = catalog.of(KindAccess).get(f"{kind.plural}.{_GROUP}")
        if access and access.problem and (access.forbidden or kind in _NEEDED):
            return access.problem
    return ""
