"""Runs each owner's operator when something that it owns has changed."""

from collections.abc import Callable
from typing import Any

import msgspec

from muster.model.errors import InputError
from muster.simulator.controllers.operators.base import (
    API_VERSIONS,
    CLUSTER_SCOPED,
    Operator,
    Write,
)
from muster.simulator.controllers.operators.jobset import JobSet
from muster.simulator.controllers.operators.kubeflow import MPIJob, PyTorchJob, TFJob
from muster.simulator.controllers.operators.lws import LeaderWorkerSet
from muster.simulator.controllers.operators.objects import Body, Object, Objects
from muster.simulator.controllers.operators.ray import RayCluster, RayJob
from muster.simulator.controllers.operators.spark import SparkApplication
from muster.simulator.controllers.operators.trainer import TrainJob

_ALL: tuple[type[Operator[Any]], ...] = (
    *(JobSet, TrainJob, LeaderWorkerSet, PyTorchJob, TFJob, MPIJob),
    *(RayCluster, RayJob, SparkApplication),
)
OPERATORS = {each.__name__: each for each in _ALL}
# The API version of each kind that needs a CustomResourceDefinition.
CUSTOM = {kind: version for kind, version in API_VERSIONS.items() if "." in version}
_MOST_PODS = 100_000
# Operators check the fields that they decide by. Templates are looked into as they come.
_MALFORMED = (msgspec.ValidationError, ValueError, TypeError, AttributeError, KeyError)


class Operators:
    api_versions = API_VERSIONS
    cluster_scoped = CLUSTER_SCOPED
    webhook_labels = tuple(each.webhook_label for each in _ALL if each.webhook_label)

    def __init__(self, complain: Callable[[Body, str], object]) -> None:
        """`complain` is given an object that an operator cannot handle, and the cause."""
        self.objects = Objects()
        self._complain = complain
        self._dirty: dict[str, None] = {}

    def put(self, body: Body) -> None:
        self.objects.put(new := Object(body))
        self.touch(new)
        if new.kind.endswith("TrainingRuntime"):
            waiting = (each for each in self.objects.by_uid.values() if each.kind == "TrainJob")
            self._dirty |= dict.fromkeys(each.uid for each in waiting)

    def remove(self, uid: str) -> None:
        if old := self.objects.by_uid.get(uid):
            self.touch(old)
            self.objects.remove(old)

    def touch(self, changed: Object) -> None:
        owners = (each for each in self.objects.lineage(changed) if each.kind in OPERATORS)
        self._dirty |= dict.fromkeys(each.uid for each in owners)

    def size(self, owner: Object) -> int:
        return OPERATORS[owner.kind](owner, self.objects).size

    def sync(self) -> list[Write]:
        dirty, self._dirty = self._dirty, {}
        writes: list[Write] = []
        for owner in filter(None, map(self.objects.by_uid.get, dirty)):
            try:
                operator = OPERATORS[owner.kind](owner, self.objects)
                if operator.size > _MOST_PODS:
                    raise InputError(f"it has more than {_MOST_PODS:,} pods")
                writes += [] if owner.terminating else list(operator.sync())
            except (InputError, *_MALFORMED) as error:
                self._complain(owner.body, _cause(error))
        return writes

    def admit(self, pod: Body) -> Body | None:
        """The pod as the operators' webhooks leave it, or None if one refuses it."""
        try:
            new = Object(pod)
            hook = next((each for each in _ALL if each.webhook_label in new.labels), None)
            return hook.admit(new, self.objects) if hook else pod
        except _MALFORMED as error:
            self._complain(pod, _cause(error))
            return None


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it, or one of its pods, lacks {error}"
    return str(error).replace("`$", "`$.spec")
