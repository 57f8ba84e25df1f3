"""What the operators share. One is made for each look at an owner, and remembers nothing."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import msgspec

from muster.model.wire import Wire
from muster.simulator.controllers.operators.objects import Body, Object, Objects, merged

API_VERSIONS = {
    "Node": "v1",
    "Pod": "v1",
    "Job": "batch/v1",
    "StatefulSet": "apps/v1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "TrainingRuntime": "trainer.kubeflow.org/v1alpha1",
    "ClusterTrainingRuntime": "trainer.kubeflow.org/v1alpha1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "PyTorchJob": "kubeflow.org/v1",
    "TFJob": "kubeflow.org/v1",
    "MPIJob": "kubeflow.org/v2beta1",
    "RayCluster": "ray.io/v1",
    "RayJob": "ray.io/v1",
    "SparkApplication": "sparkoperator.k8s.io/v1beta2",
}
CLUSTER_SCOPED = ("Node", "ClusterTrainingRuntime")


class Write(NamedTuple):
    method: str  # POST, PATCH or DELETE.
    target: Body  # The object to create, or the one that was seen.
    patch: Body | None = None
    reason: str = ""  # Of a deletion, for its pods.


Writes: TypeAlias = Iterator[Write]


class Keys(Wire, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Template(Wire, frozen=True):
    """Of a pod, or of a Job."""

    spec: dict[str, Any]
    metadata: Keys = Keys()

    def body(
        self, labels: Mapping[str, object] = {}, annotations: Mapping[str, object] = {}
    ) -> Body:
        metadata = {
            "labels": self.metadata.labels | _texts(labels),
            "annotations": self.metadata.annotations | _texts(annotations),
        }
        return {"metadata": metadata, "spec": self.spec}


S = TypeVar("S")


class Operator(ABC, Generic[S]):
    """Making one raises `ValidationError` or `InputError` for an owner that it cannot run."""

    fields: type[S]
    webhook_label: ClassVar[str] = ""  # Pods that have this label pass through `admit`.

    def __init__(self, owner: Object, objects: Objects) -> None:
        self.owner, self.objects = owner, objects
        self.spec = msgspec.convert(owner.spec, self.fields)

    @property
    @abstractmethod
    def size(self) -> int:
        """How many pods all its stages have."""

    @abstractmethod
    def sync(self) -> Writes: ...

    @staticmethod
    def admit(pod: Object, objects: Objects) -> Body | None:
        """The operator's webhook: the pod as it is stored, or None to refuse it for now."""
        return pod.body

    def _children(self, kind: str) -> list[Object]:
        return self.objects.children(self.owner, kind)

    def _create(self, kind: str, name: str, body: Body, owner: Object | None = None) -> Writes:
        """Does nothing while the name is taken, even by an object that is terminating."""
        if self.objects.get(kind, self.owner.namespace, name) is None:
            others = body["metadata"].get("ownerReferences", ())
            references = [reference(owner or self.owner) | {"controller": True}, *others]
            own = {"name": name, "namespace": self.owner.namespace, "ownerReferences": references}
            header = {"apiVersion": API_VERSIONS[kind], "kind": kind}
            yield Write("POST", body | header | {"metadata": body["metadata"] | own})

    def _patch(self, target: Object, **patch: Body) -> Writes:
        if merged(target.body, patch) != target.body:
            yield Write("PATCH", target.body, patch)

    def _delete(self, targets: Iterable[Object], what: str) -> Writes:
        reason = f"OperatorDeleted: Its {self.owner.kind} {what}."
        yield from (Write("DELETE", t.body, reason=reason) for t in targets if not t.terminating)

    def _set_suspend(self, child: Object, *, suspend: bool) -> Writes:
        if child.spec.get("suspend", False) != suspend:
            yield from self._patch(child, spec={"suspend": suspend})

    def _finish(self, condition: str) -> Writes:
        return self._patch(self.owner, status=conditions(condition))


def reference(owner: Object) -> Body:
    names = {"kind": owner.kind, "name": owner.name, "uid": owner.uid}
    return {"apiVersion": API_VERSIONS[owner.kind], **names, "blockOwnerDeletion": True}


def conditions(*types: str) -> Body:
    return {"conditions": [{"type": each, "status": "True"} for each in types]}


def digest(text: str) -> str:
    return hashlib.sha1(text.encode(errors="replace"), usedforsecurity=False).hexdigest()


def exclusive(pod: Body, topology: str, key: str, **scope: Body) -> Body:
    """The pod joins those with its value of the label `key`, and repels those with another."""
    value = pod["metadata"]["labels"][key]
    expressions = {
        "podAffinity": [{"key": key, "operator": "In", "values": [value]}],
        "podAntiAffinity": [
            {"key": key, "operator": "Exists"},
            {"key": key, "operator": "NotIn", "values": [value]},
        ],
    }
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    for name, each in expressions.items():
        term = {"labelSelector": {"matchExpressions": each}, "topologyKey": topology, **scope}
        terms = pod["spec"].get("affinity", {}).get(name, {}).get(required, ())
        pod = merged(pod, {"spec": {"affinity": {name: {required: [*terms, term]}}}})
    return pod


def _texts(table: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in table.items()}
