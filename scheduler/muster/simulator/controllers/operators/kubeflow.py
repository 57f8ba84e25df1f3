"""Plays Kubeflow's training-operator v1 and its MPI operator."""

from typing import ClassVar, Literal, TypeVar

from msgspec import field

from muster.model.wire import Wire
from muster.simulator.controllers.base import Count
from muster.simulator.controllers.operators.base import Operator, Template, Writes
from muster.simulator.controllers.operators.objects import Body, Object

_PREFIX = "training.kubeflow.org/"


class _Replicas(Wire, frozen=True):
    template: Template
    replicas: Count = 1
    restart_policy: str = "Never"


class _RunPolicy(Wire, frozen=True):
    suspend: bool = False
    clean_pod_policy: Literal["None", "Running", "All"] = "None"
    backoff_limit: Count = 6


class _Fields(Wire, frozen=True, kw_only=True):
    roles: dict[str, _Replicas]
    run_policy: _RunPolicy = _RunPolicy()


class _PyTorchFields(_Fields, frozen=True, kw_only=True):
    roles: dict[str, _Replicas] = field(name="pytorchReplicaSpecs")


class _TensorFlowFields(_Fields, frozen=True, kw_only=True):
    roles: dict[str, _Replicas] = field(name="tfReplicaSpecs")


class _MpiFields(_Fields, frozen=True, kw_only=True):
    roles: dict[str, _Replicas] = field(name="mpiReplicaSpecs")
    launcher_creation_policy: Literal["AtStartup", "WaitForWorkersReady"] = "AtStartup"
    run_launcher_as_worker: bool = False

    def __post_init__(self) -> None:
        if "Launcher" not in self.roles:
            raise ValueError("mpiReplicaSpecs needs a Launcher")


F = TypeVar("F", bound=_Fields)


class _Kubeflow(Operator[F]):
    operator_name: ClassVar[str]

    @property
    def size(self) -> int:
        return sum(role.replicas for role in self.spec.roles.values())

    def _sync_pods(self, wanted: dict[str, Body], decisive: Object | None) -> Writes:
        """The job ends when `decisive` does. A lost pod comes back under its name."""
        pods, policy = self._children("Pod"), self.spec.run_policy
        if self.owner.finished:
            if policy.clean_pod_policy != "None":
                yield from self._delete((pod for pod in pods if not pod.finished), "has ended")
        elif decisive and decisive.finished:
            yield from self._finish("Succeeded" if decisive.succeeded else "Failed")
        elif policy.suspend:
            yield from self._delete(pods, "is suspended")
        else:
            yield from self._delete((pod for pod in pods if pod.name not in wanted), "shrank")
            for name, body in wanted.items():
                yield from self._create("Pod", name, body)

    def _pod(self, role: _Replicas, labels: Body) -> Body:
        labels = {"operator-name": self.operator_name, "job-name": self.owner.name} | labels
        pod = role.template.body({_PREFIX + key: value for key, value in labels.items()})
        policy = "Never" if role.restart_policy == "ExitCode" else role.restart_policy
        return pod | {"spec": pod["spec"] | {"restartPolicy": policy}}


class _TrainingJob(_Kubeflow[F]):
    worker_may_lead: ClassVar[bool]

    def sync(self) -> Writes:
        roles = {name.lower(): role for name, role in self.spec.roles.items()}
        first = next((name for name in ("chief", "master") if name in roles), "worker")
        wanted = {}
        for name, role in roles.items():
            for index in range(role.replicas):
                labels = {"replica-type": name, "replica-index": index}
                if (name, index) == (first, 0) and (name != "worker" or self.worker_may_lead):
                    labels["job-role"] = "master"
                wanted[f"{self.owner.name}-{name}-{index}"] = self._pod(role, labels)
        decisive = self.objects.get("Pod", self.owner.namespace, f"{self.owner.name}-{first}-0")
        return self._sync_pods(wanted, decisive)


class PyTorchJob(_TrainingJob[_PyTorchFields]):
    fields = _PyTorchFields
    operator_name = "pytorchjob-controller"
    worker_may_lead = False


class TFJob(_TrainingJob[_TensorFlowFields]):
    fields = _TensorFlowFields
    operator_name = "tfjob-controller"
    worker_may_lead = True


class MPIJob(_Kubeflow[_MpiFields]):
    fields = _MpiFields
    operator_name = "mpi-operator"

    def sync(self) -> Writes:
        spec, wanted = self.spec, {}
        if role := spec.roles.get("Worker"):
            for index in range(role.replicas):
                labels = {
                    "job-role": "worker",
                    "replica-index": index + spec.run_launcher_as_worker,
                }
                wanted[f"{self.owner.name}-worker-{index}"] = self._pod(role, labels)
        launcher = next(iter(self._children("Job")), None)
        yield from self._sync_pods(wanted, launcher)
        ready = sum(pod.ready for pod in self._children("Pod")) >= len(wanted)
        if launcher:
            yield from self._set_suspend(launcher, suspend=spec.run_policy.suspend)
        elif not self.owner.finished and (ready or spec.launcher_creation_policy == "AtStartup"):
            rank = {"replica-index": 0} if spec.run_launcher_as_worker else {}
            job = {
                "template": self._pod(spec.roles["Launcher"], {"job-role": "launcher", **rank}),
                "suspend": spec.run_policy.suspend,
                "backoffLimit": spec.run_policy.backoff_limit,
            }
            body = {"metadata": {"labels": {"app": self.owner.name}}, "spec": job}
            yield from self._create("Job", f"{self.owner.name}-launcher", body)
