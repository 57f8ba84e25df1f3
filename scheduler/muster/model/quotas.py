"""A namespace's ResourceQuotas, and what pods count for in them."""

from typing import TypeAlias

from msgspec import Struct

from muster.model.catalog import Entry
from muster.model.resources import CPU, MEMORY, PODS, Resources
from muster.model.selectors import LabelSelector

# The topic of every cause that names a ResourceQuota starts with this.
QUOTA_TOPIC = "ResourceQuota"
PRIORITY_SCOPE = "PriorityClass"

# A quota can bound `limits.*` only of these resources, and reads their bare names as requests.
_STANDARD = (CPU, MEMORY, "ephemeral-storage")

Scopes: TypeAlias = tuple[tuple[str, str], ...]  # A pod's quota scopes, each with its value.


class ResourceQuota(Entry, frozen=True):
    hard: Resources
    used: Resources
    selector: LabelSelector  # Over a pod's scopes.


class Footprint(Struct, frozen=True):
    """What some pods count for, under every name by which a ResourceQuota may bound them."""

    usage: Resources = {}
    scopes: Scopes = ()


def usage_of(requests: Resources, limits: Resources) -> dict[str, int]:
    usage = {f"limits.{name}": limits[name] for name in _STANDARD if name in limits}
    for name, amount in requests.items():
        usage[f"count/{PODS}" if name == PODS else f"requests.{name}"] = amount
        if name == PODS or name in _STANDARD or name.startswith("hugepages-"):
            usage[name] = amount
    return usage


def resource_of(quota_name: str) -> str:
    return quota_name.removeprefix("requests.").removeprefix("limits.").removeprefix("count/")


def scopes_of(
    requests: Resources, priority_class: str, *, terminating: bool, cross_namespace: bool
) -> Scopes:
    scopes = {
        "Terminating" if terminating else "NotTerminating": "",
        "NotBestEffort" if CPU in requests or MEMORY in requests else "BestEffort": "",
    }
    if priority_class:
        scopes[PRIORITY_SCOPE] = priority_class
    if cross_namespace:
        scopes["CrossNamespacePodAffinity"] = ""
    return tuple(scopes.items())
