"""Plays Kubeflow Trainer, which makes a JobSet from a TrainJob and its runtime."""

import copy
from typing import Any, Literal

import msgspec

from muster.model.errors import InputError, quoted
from muster.model.wire import Wire
from muster.simulator.controllers.base import Count
from muster.simulator.controllers.operators.base import Operator, Template, Writes
from muster.simulator.controllers.operators.jobset import JobSetFields
from muster.simulator.controllers.operators.objects import Body

_STEP = "trainer.kubeflow.org/trainjob-ancestor-step"


class _RuntimeRef(Wire, frozen=True):
    name: str
    kind: Literal["ClusterTrainingRuntime", "TrainingRuntime"] = "ClusterTrainingRuntime"


class _Trainer(Wire, frozen=True):
    num_nodes: Count | None = None
    resources_per_node: dict[str, Any] | None = None


class _Fields(Wire, frozen=True):
    runtime_ref: _RuntimeRef
    trainer: _Trainer = _Trainer()
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    suspend: bool = False


class _Mpi(Wire, frozen=True):
    run_launcher_as_node: bool = False


class _Policy(Wire, frozen=True):
    num_nodes: Count = 1
    mpi: _Mpi | None = None


class _Runtime(Wire, frozen=True):
    template: Template
    ml_policy: _Policy = _Policy()


class TrainJob(Operator[_Fields]):
    fields = _Fields

    @property
    def size(self) -> int:
        made = self._children("JobSet")
        return msgspec.convert(made[0].spec if made else self._job_set()["spec"], JobSetFields).size

    def sync(self) -> Writes:
        if not (made := self._children("JobSet")):
            if not self.owner.finished:
                yield from self._create("JobSet", self.owner.name, self._job_set())
        elif made[0].finished:
            yield from self._finish("Complete" if made[0].succeeded else "Failed")
        else:
            yield from self._set_suspend(made[0], suspend=self.spec.suspend)

    def _job_set(self) -> Body:
        ref, trainer = self.spec.runtime_ref, self.spec.trainer
        namespace = self.owner.namespace if ref.kind == "TrainingRuntime" else ""
        if (found := self.objects.get(ref.kind, namespace, ref.name)) is None:
            raise InputError(f"no manifest defines its {ref.kind} {quoted(ref.name)}")
        runtime = msgspec.convert(found.spec, _Runtime)
        roles = msgspec.convert(runtime.template.spec, JobSetFields).replicated_jobs
        job_set = copy.deepcopy(runtime.template.body(self.spec.labels, self.spec.annotations))
        job_set["spec"]["suspend"] = self.spec.suspend
        mpi, nodes = runtime.ml_policy.mpi, trainer.num_nodes or runtime.ml_policy.num_nodes
        launches_too = bool(mpi and mpi.run_launcher_as_node)
        for role, body in zip(roles, job_set["spec"]["replicatedJobs"], strict=True):
            job = body["template"]["spec"]
            trains = role.template.metadata.labels.get(_STEP) == "trainer"
            # Under MPI the trainer's step is the launcher, and the workers are the job "node".
            is_node = role.name == "node" if mpi else trains
            if is_node:
                job["parallelism"] = job["completions"] = max(nodes - launches_too, 1)
            if trainer.resources_per_node and (is_node or (trains and launches_too)):
                for container in job["template"]["spec"]["containers"]:
                    if container["name"] == "node":
                        container["resources"] = trainer.resources_per_node
        return job_set
