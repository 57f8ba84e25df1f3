"""The objects of owner kinds. One that is malformed still gets an entry, which says why."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import structs

from muster.framework import OwnerKind
from muster.kube.dialects.settings import read_admission, read_settings
from muster.kube.wire.jobs import read_template
from muster.model import kueue, limits
from muster.model.causes import Cause, Reason
from muster.model.errors import InputError, quoted
from muster.model.owners import Layout, OwnerObject, PodSet, owner_key
from muster.model.wire import Metadata, PartialObject, Raw


def read_owner(kind: OwnerKind, read: Callable[[Raw], Layout], raw: Raw) -> OwnerObject:
    """`read` is the kind's own, which raises nothing but `InputError`."""
    metadata = msgspec.json.decode(raw, type=PartialObject).metadata
    settings, problem, what = read_settings(metadata), None, f"its {kind.name} {metadata.name}"
    if cause := settings.problem:
        cause = Cause(cause.reason, f"on {what}, {cause.message}")
        settings = structs.replace(settings, problem=cause)
    try:
        layout = read(raw)
        pod_sets = _pod_sets(layout, metadata)
    except InputError as error:
        layout, pod_sets = Layout(), {}
        problem = Cause(Reason.INVALID, f"{what} is invalid: {error}.")
    # `managedBy` is beside `suspend` in every kind that has both.
    beside = _fields(raw, kind.suspend[:-1]) if kind.suspend else {}
    suspended = bool(kind.suspend) and _value(beside, kind.suspend[-1]) is True
    return OwnerObject(
        owner_key(metadata.namespace, kind.name, metadata.name),
        metadata.namespace,
        metadata.name,
        metadata.uid,
        kind.name,
        kind.api_version,
        kind.plural,
        structs.replace(layout, has_run=False, finished=False),
        metadata.created,
        pod_sets,
        next((each for each in metadata.owner_references if each.controller), None),
        settings,
        problem,
        kind.suspend,
        suspended,
        metadata.resource_version if suspended else "",
        read_admission(metadata),
        layout.has_run,
        layout.finished or metadata.deletion_timestamp is not None,
        managed=kueue.has_kueue_key(metadata.labels, metadata.annotations)
        or str(_value(beside, "managedBy")).startswith(kueue.PREFIX),
    )


def _pod_sets(layout: Layout, metadata: Metadata) -> dict[str, PodSet]:
    limits.ROLES.check(len(layout.roles))
    pod_sets: dict[str, PodSet] = {}
    left = layout.min_member
    for role in layout.roles:
        limits.NAME_LENGTH.check(len(role.name))
        if role.name in pod_sets:
            raise InputError(f"it has two roles with the name {quoted(role.name)}")
        needed = role.needed if left is None else min(role.needed, left)
        left = None if left is None else left - needed
        template = read_template(role.template, metadata, owned=True)
        pod_sets[role.name] = PodSet(template, needed, role.total)
    return pod_sets


def _fields(raw: Raw, path: tuple[str, ...]) -> dict[str, msgspec.Raw]:
    """Those of the object at a path. There are none if anything else is there."""
    try:
        fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        return {}
    return _fields(fields.get(path[0], b"{}"), path[1:]) if path else fields


def _value(fields: dict[str, msgspec.Raw], name: str) -> Any:
    return msgspec.json.decode(fields.get(name, b"null"))
