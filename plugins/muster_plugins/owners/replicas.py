"""What Kubeflow's kinds share: a role for each type of replica, and one run policy."""

from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec import structs

from muster.framework import Layout, Member, OwnedGang, Pod, Role
from muster.model.catalog import Job
from muster.model.wire import Metadata, Wire
from muster_plugins.owners.wire import (
    NO_TEMPLATE,
    Condition,
    Count,
    block_size,
    holds,
    labels_of,
    number,
    value,
)

PREFIX = "training.kubeflow.org/"
SUSPEND = ("spec", "runPolicy", "suspend")
WORKER = "worker"


class ReplicaSpec(Wire, frozen=True):
    replicas: Count | None = None
    template: msgspec.Raw = NO_TEMPLATE


class _SchedulingPolicy(Wire, frozen=True):
    min_available: Count | None = None


class _RunPolicy(Wire, frozen=True):
    scheduling_policy: _SchedulingPolicy | None = None


class Spec(Wire, frozen=True, kw_only=True):
    run_policy: _RunPolicy | None = None

    @property
    def min_available(self) -> int | None:
        policy = self.run_policy and self.run_policy.scheduling_policy
        return (policy.min_available or None) if policy else None


class Status(Wire, frozen=True):
    conditions: tuple[Condition, ...] | None = None


class Replicas(Layout, frozen=True):
    first: str  # The role of a lone pod that is rank 0 of the first block, if any.
    skipped: int  # The index of the first worker.

    def member(self, pod: Pod) -> Member | None:
        # MPIJob has the second label alone, and the other kinds give it only to their master.
        role = (value(pod, f"{PREFIX}replica-type") or value(pod, f"{PREFIX}job-role")).lower()
        return self._member(role, number(pod, f"{PREFIX}replica-index"))

    def gang(self, pod: Pod, roles: Mapping[str, Role], jobs: Collection[Job]) -> OwnedGang:
        spec, later = super().gang(pod, roles, jobs)
        labels = labels_of(pod, f"{PREFIX}job-name", f"{PREFIX}operator-name")
        later = (structs.replace(m, labels=labels | {f"{PREFIX}job-role": m.role}) for m in later)
        return OwnedGang(structs.replace(spec, role_minimums=None) if self.first else spec, later)

    def _member(self, role: str, index: int | None) -> Member:
        if role == WORKER and index is not None:
            return Member(role, max(index - self.skipped, 0) + bool(self.first))
        return Member(role, 0 if role == self.first else index)


def roles_of(specs: Mapping[str, ReplicaSpec]) -> list[Role]:
    """Workers come last, since a quorum below the whole does without some of them."""
    counts = {name: 1 if each.replicas is None else each.replicas for name, each in specs.items()}
    roles = (Role(n.lower(), bytes(specs[n].template), count, count) for n, count in counts.items())
    return sorted(roles, key=lambda role: role.name == WORKER)


def layout(
    metadata: Metadata,
    status: Status | None,
    roles: Iterable[Role],
    min_member: int | None,
    skipped: int = 0,
) -> Layout:
    roles, conditions = tuple(roles), status.conditions if status else None
    return Replicas(
        _first_rank(roles, block_size(metadata.annotations)),
        skipped,
        roles=roles,
        min_member=min_member,
        has_run=holds(conditions, "Running", "Restarting"),
        finished=holds(conditions, "Succeeded", "Failed"),
    )


def _first_rank(roles: tuple[Role, ...], size: int) -> str:
    """A master or launcher shares a block with workers if they fill their blocks only with it."""
    match roles:
        case (Role(name, total=1), Role("worker", total=workers)) if size > 1:
            return name if (workers + 1) % size == 0 else ""
    return ""
