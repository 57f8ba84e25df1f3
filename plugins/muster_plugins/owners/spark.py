"""Spark, with its operator or by `spark-submit`.

The running driver asks for executors as it needs them, so the quorum is the driver alone.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from muster.framework import GangSpec, Layout, Member, OwnedGang, OwnerKind, Pod, Role
from muster.model.catalog import Job
from muster.model.errors import InputError, quoted
from muster.model.wire import Wire
from muster_plugins.owners.wire import Count, Object, value

_APPLICATION = "spark-app-selector"
_SIZE = re.compile(r"([0-9]{1,15})(?:([kmgtp])i?)?(b?)")
_LEAST_OVERHEAD_MIB = 384
_LARGEST_OVERHEAD_FACTOR = 1000


class _Gpu(Wire, frozen=True):
    name: str
    quantity: Count


class _Process(Wire, frozen=True):
    instances: Count | None = None
    cores: Count = 1
    core_request: str = ""
    memory: str = "1g"
    memory_overhead: str = ""
    gpu: _Gpu | None = None
    scheduler_name: str = ""
    priority_class_name: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    template: dict[str, Any] | None = None


class _DynamicAllocation(Wire, frozen=True):
    enabled: bool = False
    initial_executors: Count = 0
    min_executors: Count = 0


class _Spec(Wire, frozen=True):
    driver: _Process = _Process()
    executor: _Process = _Process()
    dynamic_allocation: _DynamicAllocation | None = None
    type: str = ""
    memory_overhead_factor: str = ""
    batch_scheduler: str = ""
    spark_conf: dict[str, str] | None = None


class _State(Wire, frozen=True):
    state: str = ""


class _Status(Wire, frozen=True):
    application_state: _State = _State()
    execution_attempts: int = 0


class _Application(Layout, frozen=True):
    def member(self, pod: Pod) -> Member | None:
        role = value(pod, "spark-role")
        return (
            Member(role, run=value(pod, _APPLICATION)) if role in ("driver", "executor") else None
        )

    def gang(self, pod: Pod, roles: Mapping[str, Role], jobs: Collection[Job]) -> OwnedGang:
        return OwnedGang(GangSpec(min_member=1))


def _read(raw: bytes) -> Layout:
    wire = msgspec.json.decode(raw, type=Object[_Spec, _Status])
    spec, status = wire.spec, wire.status or _Status()
    executors, dynamic = spec.executor.instances, spec.dynamic_allocation
    if dynamic and dynamic.enabled:
        executors = max(executors or 0, dynamic.initial_executors, dynamic.min_executors)
    executors = 1 if executors is None else executors
    return _Application(
        roles=(
            Role("driver", _template(spec, spec.driver), 1, 1),
            Role("executor", _template(spec, spec.executor), 0, executors),
        ),
        has_run=status.execution_attempts > 0,
        finished=status.application_state.state in ("COMPLETED", "FAILED"),
    )


def _template(application: _Spec, process: _Process) -> bytes:
    """Enough of the pod that Spark would make to tell whose it is, and to price it."""
    heap = _mebibytes(process.memory)
    if process.memory_overhead:
        extra = _mebibytes(process.memory_overhead)
    else:
        extra = max(int(heap * _overhead_factor(application)), _LEAST_OVERHEAD_MIB)
    requests = {"cpu": process.core_request or process.cores, "memory": f"{heap + extra}Mi"}
    if process.gpu:
        requests[process.gpu.name] = process.gpu.quantity
    stated = (process.template or {}).get("spec")
    stated = stated if isinstance(stated, dict) else {}
    # The operator's webhook overrides Spark's setting, which overrides the template.
    scheduler_name = (
        application.batch_scheduler
        or process.scheduler_name
        or (application.spark_conf or {}).get("spark.kubernetes.scheduler.name")
        or stated.get("schedulerName")
    )
    spec = {
        "schedulerName": scheduler_name or "",
        "priorityClassName": process.priority_class_name or stated.get("priorityClassName", ""),
        "containers": [{"name": "spark", "resources": {"requests": requests}}],
    }
    metadata = {"labels": process.labels or {}, "annotations": process.annotations or {}}
    return msgspec.json.encode({"metadata": metadata, "spec": spec})


def _overhead_factor(application: _Spec) -> float:
    if not (stated := application.memory_overhead_factor):
        return 0.4 if application.type in ("Python", "R") else 0.1
    with suppress(ValueError):
        if 0 <= float(stated) <= _LARGEST_OVERHEAD_FACTOR:
            return float(stated)
    raise InputError(f"its memoryOverheadFactor {quoted(stated)} is not a number such as 0.1")


def _mebibytes(size: str) -> int:
    """From a size as the JVM writes it. Spark takes a bare number as mebibytes."""
    if not (match := _SIZE.fullmatch(size.strip().lower())):
        raise InputError(f"{quoted(size)} is not an amount of memory such as 512m or 4g")
    unit = match[2] or match[3] or "m"
    return int(match[1]) << (10 * "bkmgtp".index(unit)) >> 20


KINDS = (
    OwnerKind(
        "sparkoperator.k8s.io/v1beta2",
        "SparkApplication",
        "sparkapplications",
        _read,
        through="Pod",
        label="sparkoperator.k8s.io/app-name",
        suspend=("spec", "suspend"),
    ),
    OwnerKind("", "Spark application", "", lambda _: _Application(), label=_APPLICATION),
)
