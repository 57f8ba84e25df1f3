"""Every kind that Muster or one of its plugins watches, and how a change becomes an event."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import msgspec

from muster.framework import Framework, Layout, OwnerKind, WatchedKind
from muster.framework.guard import PluginError, Stopwatch
from muster.kube.dialects.adapter import Adapter
from muster.kube.dialects.membership import ADAPTERS
from muster.kube.wire.catalog import read_disruption_budget, read_namespace, read_priority_class
from muster.kube.wire.jobs import read_job
from muster.kube.wire.nesting import at_any_depth
from muster.kube.wire.nodes import read_node
from muster.kube.wire.owners import read_owner
from muster.kube.wire.pods import read_pod
from muster.kube.wire.provisioning import read_provisioning_request
from muster.kube.wire.queues import QUEUE_API, read_queue
from muster.kube.wire.quotas import read_resource_quota
from muster.kube.wire.topologies import read_hyper_node, read_topology
from muster.model.catalog import (
    DisruptionBudget,
    Entry,
    Job,
    KindAccess,
    Namespace,
    PriorityClass,
)
from muster.model.errors import InputError
from muster.model.gangs import OPTIONAL_POD_GROUPS, GangKey
from muster.model.owners import OwnerObject, owner_key
from muster.model.pods import Pod
from muster.model.provisioning import PROVISIONING_API, ProvisioningRequest
from muster.model.queues import Queue
from muster.model.quotas import ResourceQuota
from muster.model.topologies import HyperNode, Topology
from muster.model.wire import Raw, object_key
from muster.state import events

E = TypeVar("E", bound=Entry)
T = TypeVar("T")
R = TypeVar("R")


class Kind(msgspec.Struct, frozen=True, eq=False):
    api_version: str
    name: str
    plural: str
    namespaced: bool
    updated: Callable[[Raw], events.Event]
    removed: Callable[[str, str, str], events.Event]  # From a namespace, a name and a UID.
    rights: tuple[str, ...] = ()  # Beyond list and watch: "patch", or "patch status".
    custom: bool = False  # The kind is served only where discovery says so.
    optional: bool = False  # Muster goes on without the kind if RBAC forbids it.
    needed_by: Callable[[Pod], bool] | None = None  # See `WatchedKind`.
    owns_pods: bool = False  # It is an `OwnerKind`, so only its pods wait if it cannot be read.
    other_versions: tuple[str, ...] = ()  # If `api_version` is not served, the first that is.
    written_by_steps: bool = False  # So a new leader must see its latest objects before it plans.

    @property
    def api_versions(self) -> tuple[str, ...]:
        return self.api_version, *self.other_versions

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def access(self, allowed: bool | None) -> events.Event:
        """From whether RBAC lets Muster watch this optional kind, or None if it is not served."""
        entry = KindAccess(str(self), served=allowed is not None, forbidden=allowed is False)
        return events.EntryUpdated(entry)

    def __str__(self) -> str:
        """As kubectl takes it."""
        return f"{self.plural}.{self.group}" if self.group else self.plural


def _catalog(
    api_version: str,
    name: str,
    plural: str,
    entry: type[E],
    read: Callable[[Raw], E],
    *,
    namespaced: bool = False,
    **details: Any,
) -> Kind:
    return Kind(
        api_version,
        name,
        plural,
        namespaced,
        lambda raw: events.EntryUpdated(read(raw)),
        lambda namespace, name, _: events.EntryDeleted(entry, object_key(namespace, name)),
        **details,
    )


def _topology(api_version: str, plural: str, entry: type[E], read: Callable[[Raw], E]) -> Kind:
    return _catalog(api_version, entry.__name__, plural, entry, read, custom=True, optional=True)


def _jobs(read: Callable[[Raw], Job]) -> Kind:
    return _catalog("batch/v1", "Job", "jobs", Job, read, namespaced=True)


def _pod_groups(adapter: Adapter) -> Kind:
    return Kind(
        adapter.api_version,
        "PodGroup",
        "podgroups",
        True,
        lambda raw: events.PodGroupUpdated(adapter.read_pod_group(raw)),
        lambda namespace, name, _: events.PodGroupDeleted(
            GangKey(namespace, name, adapter.dialect)
        ),
        rights=adapter.rights,
        custom=True,
        optional=adapter.dialect in OPTIONAL_POD_GROUPS,
        other_versions=adapter.other_versions,
    )


POD = Kind(
    "v1",
    "Pod",
    "pods",
    True,
    lambda raw: events.PodUpdated(read_pod(raw)),
    lambda _namespace, _name, uid: events.PodDeleted(uid),
)
NODE = Kind(
    "v1",
    "Node",
    "nodes",
    False,
    lambda raw: events.NodeUpdated(read_node(raw)),
    lambda _namespace, name, _uid: events.NodeDeleted(name),
)
NAMESPACE = _catalog("v1", "Namespace", "namespaces", Namespace, read_namespace)
BUILT_IN = (
    NODE,
    POD,
    NAMESPACE,
    _jobs(read_job),
    _catalog(
        "scheduling.k8s.io/v1",
        "PriorityClass",
        "priorityclasses",
        PriorityClass,
        read_priority_class,
    ),
    _catalog(
        "policy/v1",
        "PodDisruptionBudget",
        "poddisruptionbudgets",
        DisruptionBudget,
        read_disruption_budget,
        namespaced=True,
    ),
    _catalog(
        "v1", "ResourceQuota", "resourcequotas", ResourceQuota, read_resource_quota, namespaced=True
    ),
)
POD_GROUPS = {dialect: _pod_groups(adapter) for dialect, adapter in ADAPTERS.items()}
QUEUE = _catalog(
    QUEUE_API, "Queue", "queues", Queue, read_queue, rights=("patch status",), custom=True
)
# Only the service follows these, since no plan depends on them.
PROVISIONING_REQUEST = _catalog(
    PROVISIONING_API,
    "ProvisioningRequest",
    "provisioningrequests",
    ProvisioningRequest,
    read_provisioning_request,
    namespaced=True,
    rights=("create", "delete"),
    custom=True,
    optional=True,
)
TOPOLOGY = _topology("kai.scheduler/v1alpha1", "topologies", Topology, read_topology)
HYPER_NODE = _topology("topology.volcano.sh/v1alpha1", "hypernodes", HyperNode, read_hyper_node)
CUSTOM = (QUEUE, *POD_GROUPS.values(), TOPOLOGY, HYPER_NODE)


def by_type(kinds: Iterable[Kind]) -> dict[tuple[str, str], Kind]:
    """By the `apiVersion` and `kind` of a manifest."""
    return {(version, kind.name): kind for kind in kinds for version in kind.api_versions}


def watched(framework: Framework) -> tuple[Kind, ...]:
    """Muster's own kinds, and those that the configured plugins have added."""
    found = {(kind.api_version, kind.name): kind for kind in (*BUILT_IN, *CUSTOM)}
    if framework.gangs_from_owners:
        found["batch/v1", "Job"] = _jobs(partial(read_job, gangs_of_one=True))
    added = [(_of_plugin(kind, plugin), plugin) for kind, plugin in framework.kinds.items()]
    added += (
        (_of_owner(k, plugin), plugin) for k, plugin in framework.owner_kinds.items() if k.plural
    )
    for kind, plugin in added:
        if (kind.api_version, kind.name) in found:
            raise InputError(f"cannot start plugin {plugin}: {kind.name} is watched already")
        found[kind.api_version, kind.name] = kind
    return tuple(found.values())


def _guarded(plugin: str, fn: Callable[[T], R]) -> Callable[[T], R]:
    stopwatch = Stopwatch(lambda: 0)  # Not the cycle's, since the watches have their own thread.

    def call(argument: T) -> R:
        try:
            return stopwatch.call(plugin, fn, argument)
        except PluginError as error:
            # A decoder's complaint about its input is no fault of the plugin.
            complaint = isinstance(error.__cause__, msgspec.DecodeError | InputError)
            raise InputError(str(error.__cause__ if complaint else error)) from error

    return call


def _of_owner(kind: OwnerKind, plugin: str) -> Kind:
    def decode(raw: Raw) -> Layout:
        layout = at_any_depth(lambda json: kind.read(bytes(json)), raw)
        if not isinstance(layout, Layout):
            raise TypeError(f"expected a Layout, not {layout!r}")
        for role in layout.roles:
            msgspec.convert(msgspec.structs.astuple(role), tuple[str, bytes, int, int, bool])
        msgspec.convert(layout.min_member, int | None)
        return layout

    read = _guarded(plugin, decode)
    return Kind(
        kind.api_version,
        kind.name,
        kind.plural,
        True,
        lambda raw: events.EntryUpdated(read_owner(kind, read, raw)),
        lambda namespace, name, _: events.EntryDeleted(
            OwnerObject, owner_key(namespace, kind.name, name)
        ),
        rights=("patch",) if kind.suspend else (),
        custom=True,
        optional=True,
        owns_pods=True,
    )


def _of_plugin(kind: WatchedKind, plugin: str) -> Kind:
    def decode(raw: Raw) -> Entry:
        entry = at_any_depth(lambda json: kind.decode(bytes(json)), raw)
        if type(entry) is not kind.entry or not isinstance(entry.key, str):
            raise TypeError(f"expected {kind.entry.__name__} with a string key, not {entry!r}")
        return entry

    needed_by = kind.needed_by
    return _catalog(
        kind.api_version,
        kind.name,
        kind.plural,
        kind.entry,
        _guarded(plugin, decode),
        namespaced=kind.namespaced,
        rights=kind.rights,
        written_by_steps=bool(kind.rights),
        custom=kind.optional,
        other_versions=kind.other_versions,
        optional=kind.optional,
        needed_by=_guarded(plugin, lambda pod: bool(needed_by(pod))) if needed_by else None,
    )
