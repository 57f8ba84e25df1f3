"""The fields of a Job that only its controller reads."""

import re
from typing import Literal

import msgspec

from muster.model.wire import Metadata, Raw, Wire
from muster.simulator.controllers.base import Count, OwnerSpec

_KILLED = 137  # The exit code of a container that runs to the end of its grace period.


class _OnCondition(Wire, frozen=True):
    type: str
    status: str = "True"


class _OnExitCodes(Wire, frozen=True):
    operator: Literal["In", "NotIn"]
    values: tuple[int, ...]


class _Rule(Wire, frozen=True):
    action: Literal["Count", "FailIndex", "FailJob", "Ignore"]
    on_exit_codes: _OnExitCodes | None = None
    on_pod_conditions: tuple[_OnCondition, ...] = ()

    @property
    def matches_eviction(self) -> bool:
        if codes := self.on_exit_codes:
            return (_KILLED in codes.values) == (codes.operator == "In")
        return _OnCondition("DisruptionTarget") in self.on_pod_conditions


class _FailurePolicy(Wire, frozen=True):
    rules: tuple[_Rule, ...]


class JobFields(Wire, frozen=True):
    parallelism: Count = 1
    completions: Count | None = None
    completion_mode: Literal["NonIndexed", "Indexed"] = "NonIndexed"
    backoff_limit: Count | None = None
    backoff_limit_per_index: Count | None = None
    max_failed_indexes: Count | None = None
    pod_failure_policy: _FailurePolicy | None = None
    pod_replacement_policy: Literal["TerminatingOrFailed", "Failed"] | None = None

    def __post_init__(self) -> None:
        if self.indexed and self.completions is None and self.parallelism != 1:
            raise ValueError("an Indexed Job needs completions")
        if self.backoff_limit_per_index is not None and not self.indexed:
            raise ValueError("backoffLimitPerIndex needs completionMode: Indexed")

    @property
    def indexed(self) -> bool:
        return self.completion_mode == "Indexed"

    @property
    def most_failures(self) -> int:
        default = 6 if self.backoff_limit_per_index is None else 2**31 - 1
        return default if self.backoff_limit is None else self.backoff_limit

    @property
    def on_eviction(self) -> str:
        rules = self.pod_failure_policy.rules if self.pod_failure_policy else ()
        return next((rule.action for rule in rules if rule.matches_eviction), "Count")

    @property
    def awaits_exit(self) -> bool:
        """Whether a terminating pod is counted and replaced only once it has gone."""
        return self.pod_failure_policy is not None or self.pod_replacement_policy == "Failed"


class _Status(Wire, frozen=True):
    failed: Count = 0
    completed_indexes: str = ""
    failed_indexes: str = ""


class _Job(Wire, frozen=True):
    metadata: Metadata
    spec: JobFields = msgspec.field(default_factory=JobFields)
    status: _Status = _Status()


class JobSpec(OwnerSpec, frozen=True):
    fields: JobFields = msgspec.field(default_factory=JobFields)
    raw: bytes = b""  # The whole Job.
    failed: int = 0
    completed_indexes: tuple[range, ...] = ()
    failed_indexes: tuple[range, ...] = ()


def read_job_spec(raw: Raw) -> JobSpec:
    wire = msgspec.json.decode(raw, type=_Job)
    return JobSpec(
        wire.metadata.key,
        "Job",
        wire.metadata.uid,
        wire.metadata.created,
        fields=wire.spec,
        raw=bytes(raw),
        failed=wire.status.failed,
        completed_indexes=_ranges(wire.status.completed_indexes),
        failed_indexes=_ranges(wire.status.failed_indexes),
    )


def _ranges(indexes: str) -> tuple[range, ...]:
    """Reads a list such as "1,3-5"."""
    found = re.findall(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", indexes)
    return tuple(range(int(first), int(last or first) + 1) for first, last in found)
