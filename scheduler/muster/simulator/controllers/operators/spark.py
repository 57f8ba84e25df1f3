"""Plays the Spark operator, and the driver, which creates its executors once it runs."""

import re
from typing import Annotated, Any

from msgspec import Meta

from muster.model.errors import InputError, quoted
from muster.model.wire import Wire
from muster.simulator.controllers.base import Count
from muster.simulator.controllers.operators.base import (
    Operator,
    Template,
    Writes,
    digest,
    reference,
)
from muster.simulator.controllers.operators.objects import Body, Object

_PREFIX = "sparkoperator.k8s.io/"
_MIB = {"k": 1 / 1024, "": 1, "m": 1, "g": 1024, "t": 1024**2}
_LEAST_OVERHEAD_MIB = 384


class _Gpu(Wire, frozen=True):
    name: str
    quantity: Count


class _Role(Wire, frozen=True):
    template: Template = Template({})
    instances: Count = 1
    cores: Count = 1
    core_request: str | None = None
    memory: str = "1g"
    memory_overhead: str | None = None
    gpu: _Gpu | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    scheduler_name: str | None = None
    priority_class_name: str | None = None
    node_selector: dict[str, str] | None = None
    tolerations: list[Any] | None = None
    affinity: dict[str, Any] | None = None


class _DynamicAllocation(Wire, frozen=True):
    enabled: bool = False
    initial_executors: Count = 0
    min_executors: Count = 0


class _RestartPolicy(Wire, frozen=True):
    type: str = "Never"
    on_failure_retries: Count = 0


class _Fields(Wire, frozen=True):
    type: str = "Scala"
    memory_overhead_factor: Annotated[str, Meta(pattern=r"^[0-9]{0,3}([.][0-9]+)?$")] = ""
    driver: _Role = _Role()
    executor: _Role = _Role()
    dynamic_allocation: _DynamicAllocation = _DynamicAllocation()
    restart_policy: _RestartPolicy = _RestartPolicy()
    batch_scheduler: str | None = None
    spark_conf: dict[str, Any] | None = None
    suspend: bool = False

    @property
    def executors(self) -> int:
        dynamic = self.dynamic_allocation
        more = (dynamic.initial_executors, dynamic.min_executors) if dynamic.enabled else ()
        return max((self.executor.instances, *more))

    @property
    def overhead_factor(self) -> float:
        return float(self.memory_overhead_factor or (0.4 if self.type in ("Python", "R") else 0.1))


class SparkApplication(Operator[_Fields]):
    fields = _Fields

    @property
    def size(self) -> int:
        return 1 + self.spec.executors

    def sync(self) -> Writes:
        drivers, attempts = self._children("Pod"), len(self.objects.lost(self.owner))
        policy = self.spec.restart_policy
        retries = policy.on_failure_retries if policy.type == "OnFailure" else 0
        state = self.owner.status.get("applicationState", {}).get("state")
        if self.spec.suspend:
            yield from self._delete(drivers, "is suspended")
            yield from self._report("SUSPENDED")
        elif drivers and drivers[0].finished:
            yield from self._delete(self.objects.children(drivers[0]), "has ended")
            yield from self._report("COMPLETED" if drivers[0].succeeded else "FAILED")
        elif drivers:
            yield from self._report("RUNNING" if drivers[0].ready else "SUBMITTED")
            yield from self._sync_executors(drivers[0]) if drivers[0].ready else ()
        elif attempts > retries and policy.type != "Always" and state != "SUSPENDED":
            yield from self._report("FAILED")
        elif state not in ("COMPLETED", "FAILED"):
            submission = digest(f"{self.owner.uid}/{attempts}")[:32]
            body = self._pod("driver", self.spec.driver, f"spark-{submission}", submission)
            yield from self._create("Pod", f"{self.owner.name}-driver", body)

    def _report(self, state: str) -> Writes:
        return self._patch(self.owner, status={"applicationState": {"state": state}})

    def _sync_executors(self, driver: Object) -> Writes:
        """Each has the next ID, and the application as an owner that does not control it."""
        pods = self.objects.children(driver)
        first = len(pods) + len(self.objects.lost(driver)) + 1
        missing = self.spec.executors - sum(not pod.terminating for pod in pods)
        run = driver.labels["spark-app-selector"], driver.labels[f"{_PREFIX}submission-id"]
        for number in range(first, first + missing):
            body = self._pod("executor", self.spec.executor, *run)
            body["metadata"]["labels"]["spark-exec-id"] = str(number)
            body["metadata"]["ownerReferences"] = [reference(self.owner)]
            yield from self._create("Pod", f"{self.owner.name}-exec-{number}", body, driver)

    def _pod(self, name: str, role: _Role, selector: str, submission: str) -> Body:
        labels = {
            "spark-role": name,
            "spark-app-name": self.owner.name,
            "spark-app-selector": selector,
            f"{_PREFIX}app-name": self.owner.name,
            f"{_PREFIX}submission-id": submission,
            f"{_PREFIX}launched-by-spark-operator": "true",
        }
        pod = role.template.body(self.owner.labels | role.labels | labels, role.annotations)
        heap = _mib(role.memory)
        overhead = max(int(heap * self.spec.overhead_factor), _LEAST_OVERHEAD_MIB)
        memory = heap + (_mib(role.memory_overhead) if role.memory_overhead else overhead)
        resources = {
            "requests": {"cpu": role.core_request or str(role.cores), "memory": f"{memory}Mi"},
            "limits": {role.gpu.name: str(role.gpu.quantity)} if role.gpu else {},
        }
        configured = (self.spec.spark_conf or {}).get("spark.kubernetes.scheduler.name")
        stated = {
            "containers": [{"name": name, "image": "spark", "resources": resources}],
            "restartPolicy": "Never",
            "schedulerName": self.spec.batch_scheduler or role.scheduler_name or configured,
            "priorityClassName": role.priority_class_name,
            "nodeSelector": role.node_selector,
            "tolerations": role.tolerations,
            "affinity": role.affinity,
        }
        return pod | {"spec": pod["spec"] | {key: value for key, value in stated.items() if value}}


def _mib(amount: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,12})([kmgt]?)b?", amount.lower())):
        raise InputError(f"{quoted(amount)} is not an amount of memory such as 512m or 2g")
    return int(int(found[1]) * _MIB[found[2]])
