"""The two writes to a claim. Each names the version that it was decided on, or it is refused."""

from typing import Any

import msgspec
from msgspec import structs

from muster.framework import Catalog, Framework, Patch, Step
from muster_plugins.devices.entries import (
    API_VERSION,
    FINALIZER,
    Allocation,
    ClaimSpec,
    Consumer,
    ResourceClaim,
)
from muster_plugins.devices.status import allocation_status


class _ClaimStep(Step, frozen=True):
    claim: str
    uid: str
    resource_version: str
    reserved_for: tuple[Consumer, ...]  # The whole list, as it is to be.


class ReserveClaim(_ClaimStep, frozen=True):
    spec: ClaimSpec
    allocation: Allocation | None  # None if the claim has one already.
    finalizers: tuple[str, ...]  # As they are.

    @property
    def adds_finalizer(self) -> bool:
        return self.allocation is not None and FINALIZER not in self.finalizers


class ReleaseClaim(_ClaimStep, frozen=True):
    deallocates: bool


def add_steps(framework: Framework) -> None:
    # `Amender.release` is the undo, since it serves after a crash as well.
    framework.add_step(ReserveClaim, _reserve, undo=None, simulate=_reserved)
    framework.add_step(ReleaseClaim, _release, undo=None, simulate=_released)


def _reserve(step: ReserveClaim) -> list[Patch]:
    status = {}
    if step.allocation:
        claim = ResourceClaim(step.claim, step.uid, step.resource_version, step.spec)
        status["allocation"] = allocation_status(claim, step.allocation)
    if not step.adds_finalizer:
        return [_status(step, status)]
    # The API server ignores the metadata of a write to the status.
    metadata = _metadata(step) | {"finalizers": [*step.finalizers, FINALIZER]}
    protect = Patch(API_VERSION, "resourceclaims", step.claim, {"metadata": metadata})
    return [protect, _status(step, status)]


def _release(step: ReleaseClaim) -> list[Patch]:
    return [_status(step, {"allocation": None, "devices": None} if step.deallocates else {})]


def _status(step: _ClaimStep, status: dict[str, Any]) -> Patch:
    body = {"metadata": _metadata(step), "status": status}
    status["reservedFor"] = msgspec.to_builtins(step.reserved_for) or None
    return Patch(API_VERSION, "resourceclaims", step.claim, body, "status")


def _metadata(step: _ClaimStep) -> dict[str, Any]:
    return {"uid": step.uid, "resourceVersion": step.resource_version}


def _reserved(step: ReserveClaim, catalog: Catalog) -> list[ResourceClaim]:
    finalizers = step.finalizers + (FINALIZER,) * step.adds_finalizer
    allocated = {"allocation": step.allocation} if step.allocation else {}
    return _patched(step, catalog, finalizers=finalizers, **allocated)


def _released(step: ReleaseClaim, catalog: Catalog) -> list[ResourceClaim]:
    return _patched(step, catalog, **({"allocation": None} if step.deallocates else {}))


def _patched(step: _ClaimStep, catalog: Catalog, **fields: object) -> list[ResourceClaim]:
    claim = catalog.of(ResourceClaim).get(step.claim)
    if claim is None or claim.resource_version != step.resource_version:
        return []
    version = str(int(claim.resource_version) + 1 if claim.resource_version.isdecimal() else 1)
    fields |= {"resource_version": version, "reserved_for": step.reserved_for}
    return [structs.replace(claim, **fields)]
