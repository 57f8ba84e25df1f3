"""Follows a pod's controllers up to the objects of owner kinds. It keeps nothing."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from muster.framework import Catalog, OwnerKind
from muster.model.catalog import Job, KindAccess
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangSpec
from muster.model.owners import OwnerObject, owner_key
from muster.model.pods import Owner, Pod

_MOST_OWNERS = 4  # References can form a cycle.


class Chain(NamedTuple):
    name: str  # That of the nearest owner, known or not.
    owners: tuple[OwnerObject, ...]  # The nearest first.
    keys: tuple[str, ...]  # The `owner_key` of each object that was looked up.
    cause: Cause | None = None  # Why the pod's gang cannot be told.

    @property
    def settings(self) -> GangSpec:
        """Those of the top owner win, since that is the object that people submit."""
        return reduce(GangSpec.over, (each.settings for each in reversed(self.owners)), GangSpec())


class OwnerChains:
    def __init__(self, catalog: Catalog, kinds: Iterable[OwnerKind]) -> None:
        self.kinds = {kind.name: kind for kind in kinds}
        self._catalog = catalog
        self._labelled = [kind for kind in self.kinds.values() if kind.label]
        self._labels = frozenset(kind.label for kind in self._labelled)
        self._without_object = {
            kind.name: kind.read(b"{}") for kind in self._labelled if not kind.plural
        }

    def of_pod(self, pod: Pod) -> Chain | None:
        """None if no object of an owner kind is above the pod."""
        controller = pod.owners[0] if pod.owners and pod.owners[0].controller else None
        if controller and self.knows(controller):
            return self._above(pod.namespace, controller, ())
        through, keys = controller.kind if controller else "", tuple[str, ...]()
        if controller and through == "Job":
            job = self._catalog.of(Job).get(pod.job_key)
            if job and controller.uid in ("", job.uid):
                if job.parent and self.knows(job.parent):
                    keys = (owner_key(pod.namespace, "Job", controller.name),)
                    return self._above(pod.namespace, job.parent, keys)
                through = ""
        for kind in () if self._labels.isdisjoint(pod.labels) else self._labelled:
            if not (name := pod.labels.get(kind.label)):
                continue
            if not kind.plural:
                layout = self._without_object[kind.name]
                owner = OwnerObject("", pod.namespace, name, "", kind.name, "", "", layout)
                return Chain(name, (owner,), ())
            if controller and through == kind.through == "Job":  # Only the Job knows whose it is.
                keys = (owner_key(pod.namespace, "Job", controller.name),)
                return Chain(name, (), keys, _unseen("Job", controller.name))
            if through and through == kind.through:
                return self._above(pod.namespace, Owner(kind.name, name), ())
        return None

    def knows(self, reference: Owner) -> bool:
        kind = self.kinds.get(reference.kind)
        version = reference.api_version
        return kind is not None and (version == kind.api_version or "/" not in version)

    def _above(self, namespace: str, nearest: Owner, keys: tuple[str, ...]) -> Chain:
        owners, cause, reference = list[OwnerObject](), None, nearest
        while len(owners) < _MOST_OWNERS:
            keys = (*keys, owner_key(namespace, reference.kind, reference.name))
            owner = self._catalog.of(OwnerObject).get(keys[-1])
            if owner is None or reference.uid not in ("", owner.uid):
                cause = cause or self._why_missing(reference, is_parent=bool(owners))
                break
            owners.append(owner)
            cause = cause or owner.problem
            if not (owner.parent and self.knows(owner.parent)):
                break
            reference = owner.parent
        makes_gangs = self.kinds[nearest.kind].makes_gangs
        return Chain(nearest.name, tuple(owners), keys, cause if makes_gangs else None)

    def _why_missing(self, reference: Owner, *, is_parent: bool) -> Cause | None:
        access = self._catalog.of(KindAccess).get(self.kinds[reference.kind].resource)
        if not (access and access.problem):
            return _unseen(reference.kind, reference.name)
        if is_parent and not access.served:
            return None
        message = f"its {reference.kind} {reference.name} cannot be read, as {access.problem}."
        return Cause(Reason.WAITING_FOR_POD_GROUP, message)


def _unseen(kind: str, name: str) -> Cause:
    message = f"its {kind} {name} has not been seen yet, or has been deleted."
    return Cause(Reason.WAITING_FOR_POD_GROUP, message)
