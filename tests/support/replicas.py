"""Plays the controllers that replace lost pods, for the I/O-free core."""

import copy
import itertools

from muster.state.effects import DeletePod
from tests.support.jobs import Admitting
from tests.support.manifests import owned_by, pod

CONSOLIDATING = "allocate, consolidate, reclaim, preempt, reserve"


def consolidating(**arguments):
    configurations = [{"name": "consolidate", "arguments": arguments}]
    return {"actions": CONSOLIDATING, "configurations": configurations}


def of_deployment(name, revision="1", *, labels=None):
    """The keywords for `pod` or `gang` that put it in a Deployment."""
    labels = {"app": name, "pod-template-hash": revision, **(labels or {})}
    return {"metadata": owned_by("ReplicaSet", f"{name}-{revision}"), "labels": labels}


def replica(name, gpus, on=None, *, revision="1", labels=None, **options):
    """A pod of the Deployment that its name begins with. It may run `on` a node already."""
    owned = of_deployment(name.partition("-")[0], revision, labels=labels)
    return pod(name, gpus, **owned, **options, **({"nodeName": on} if on else {}))


class Replacing(Admitting):
    def __init__(self, *manifests, config=None, **options):
        self.lost = []
        self._generation = itertools.count(1)
        super().__init__(*manifests, config=config or consolidating(), **options)

    def replace(self, *, run=True):
        """Make a new pod for each that Muster has deleted. Returns their names."""
        lost, self.lost = self.lost, []
        for each in lost:
            metadata = each["metadata"]
            for key in ("uid", "creationTimestamp", "deletionTimestamp"):
                metadata.pop(key, None)
            for key in ("muster.dev/placement", "muster.dev/gpu"):
                metadata["annotations"].pop(key, None)
            if metadata["ownerReferences"][0]["kind"] != "StatefulSet":
                metadata["name"] += f".{next(self._generation)}"
            del each["spec"]["nodeName"]
            each.pop("status", None)
        self.add(*lost, run=run)
        return [each["metadata"]["name"] for each in lost]

    def _perform(self, effect):
        if isinstance(effect, DeletePod) and effect.pod.owners:
            pods = (each for (kind, _), each in self.objects.items() if kind == "Pod")
            [manifest] = (each for each in pods if each["metadata"]["uid"] == effect.pod.uid)
            self.lost.append(copy.deepcopy(manifest))
        super()._perform(effect)
