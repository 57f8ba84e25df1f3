"""What a dialect must supply, and the parts of a PodGroup that all dialects share."""

import copy
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import msgspec

from muster.kube.dialects.settings import ADMITTED, PREFIX, invalid, read_settings
from muster.kube.wire.nesting import shallow
from muster.model import limits
from muster.model.errors import InputError
from muster.model.gangs import Dialect, GangKey, GangSpec, Membership, PodGroup, Progress
from muster.model.resources import largest
from muster.model.wire import Metadata, Quantities, Raw, Wire, read_resources

Status: TypeAlias = dict[str, Any]


class Report(msgspec.Struct, frozen=True):
    """The status, annotations and Events that a PodGroup should have."""

    status: Status  # The fields that Muster owns. A zero, or anything else empty, is left out.
    annotations: dict[str, str] = {}  # To be written before the status.
    events: tuple[tuple[str, str], ...] = ()  # As (reason, message), once the status is written.


class CommonSpec(Wire, frozen=True):
    min_member: int = 0
    min_resources: Quantities = {}
    schedule_timeout_seconds: int = 0
    priority_class_name: str = ""

    @property
    def quorum(self) -> int:
        if self.min_member < 0:
            raise InputError(f"minMember is {self.min_member}")
        return self.min_member

    @property
    def resources(self) -> tuple[tuple[str, int], ...] | None:
        """Operators add ResourceQuota's spellings, such as `limits.cpu`, which no node offers."""
        amounts = largest(
            read_resources({name.removeprefix("requests."): quantity})
            for name, quantity in self.min_resources.items()
            if not name.startswith(("limits.", "count/"))
        )
        return tuple(sorted(amounts.items())) or None

    @property
    def limits(self) -> tuple[tuple[str, int], ...]:
        stated = {
            name.removeprefix("limits."): quantity
            for name, quantity in self.min_resources.items()
            if name.startswith("limits.")
        }
        return tuple(sorted(read_resources(stated).items()))

    @property
    def timeout_seconds(self) -> int | None:
        return self.schedule_timeout_seconds if self.schedule_timeout_seconds > 0 else None


class _PodGroup(Wire, frozen=True):
    metadata: Metadata
    spec: Any = None
    status: Any = None


class Adapter(ABC):
    dialect: Dialect
    api_version: str
    other_versions: tuple[str, ...] = ()  # As in `Kind`, like `rights`.
    rights: tuple[str, ...] = ("patch status", "patch")
    usual_schedulers: tuple[str, ...]

    def at(self, api_version: str) -> "Adapter":
        """The adapter for a cluster that serves this version."""
        adapter = copy.copy(self)
        adapter.api_version = api_version
        return adapter

    @abstractmethod
    def membership(self, pod: Metadata) -> Membership | None:
        """The gang that a pod names in this dialect."""

    def settings(self, metadata: Metadata, spec: object) -> GangSpec:
        """What a PodGroup states in this dialect. May raise a validation or input error."""
        wire = msgspec.convert(spec, CommonSpec)
        return GangSpec(
            min_member=wire.quorum, min_resources=wire.resources, wait_seconds=wire.timeout_seconds
        )

    @abstractmethod
    def report(self, group: PodGroup, progress: Progress, now: float) -> Report:
        """The status that this dialect's users expect, given what the PodGroup shows now."""

    def read_pod_group(self, raw: Raw) -> PodGroup:
        """A PodGroup with a malformed spec is read too, so that its pods can say what is wrong."""
        # The PodGroup's status is kept whole, to be compared and written back.
        wire = msgspec.json.decode(shallow(raw), type=_PodGroup)
        metadata, spec = wire.metadata, wire.spec or {}
        if isinstance(spec, dict):  # To Kubernetes, a null is a field that is not set.
            spec = {field: value for field, value in spec.items() if value is not None}
        try:
            settings = self.settings(metadata, spec)
            limits.check_gang(settings)
        except (msgspec.ValidationError, InputError) as error:
            settings, spec = GangSpec(problem=invalid("The spec of its PodGroup", error)), {}
        group = PodGroup(
            GangKey(metadata.namespace, metadata.name, self.dialect),
            metadata.uid,
            metadata.resource_version,
            metadata.created,
            read_settings(metadata).over(settings),
            status=wire.status if isinstance(wire.status, dict) else {},
            usual_schedulers=self.usual_schedulers,
            names_muster=any(
                key.startswith(PREFIX) and key != ADMITTED
                for key in (*metadata.annotations, *metadata.labels)
            ),
        )
        return self.finish(group, metadata, spec)

    def finish(self, group: PodGroup, metadata: Metadata, spec: object) -> PodGroup:
        """Adds the fields that only this dialect's PodGroups have."""
        return group


def conditions_of(group: PodGroup) -> list[Status]:
    """A copy of a PodGroup's conditions, without malformed entries."""
    conditions = group.status.get("conditions")
    listed = conditions if isinstance(conditions, list) else []
    return [each for each in listed if isinstance(each, dict)]


def put_condition(conditions: list[Status], condition: Status, identity: str) -> None:
    """Replace the entry that has the same value of `identity`, in place, or else append."""
    for at, each in enumerate(conditions):
        if each.get(identity) == condition[identity]:
            conditions[at] = condition
            return
    conditions.append(condition)


def pods_in(progress: Progress) -> int:
    return progress.unbound + placed_in(progress)


def placed_in(progress: Progress) -> int:
    return progress.bound + progress.succeeded + progress.failed + progress.terminating
