"""Binds a pod only once a cache operator has copied the pod's Dataset to its node."""

import msgspec

from muster.framework import (
    BindContext,
    Catalog,
    Cause,
    Change,
    CycleState,
    Entry,
    Framework,
    KindAccess,
    Patch,
    Plugin,
    Pod,
    Reason,
    Step,
    WatchedKind,
)
from muster.model.wire import Metadata, Wire

API = "example.com/v1"
DATASET = "example.com/dataset"
NAME = "datasets"  # As in the entry point.


class Dataset(Entry, frozen=True):
    copies: dict[str, str]  # By node: Ready or Failed.


class RequestCopy(Step, frozen=True):
    dataset: str
    pod: str
    node: str | None  # None withdraws the pod's request.


class Datasets(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        self._framework = framework
        framework.add_kind(
            WatchedKind(
                API,
                "Dataset",
                "datasets",
                Dataset,
                _decode,
                namespaced=True,
                rights=("patch",),
                optional=True,
            )
        )
        framework.add_step(RequestCopy, _write, undo=_withdraw, simulate=_copy_at_once)
        framework.add_pre_predicate_fn(self._missing)
        framework.add_pre_bind_fn(_await_copy)
        framework.wake_on(Change.PLUGIN_OBJECT)

    def setup_bind_context_extension(self, state: CycleState, context: BindContext) -> None:
        if key := _dataset_of(context.pod):
            context.steps.append(RequestCopy(key, context.pod.name, context.node))
            context.extensions[NAME] = key

    def _missing(self, pod: Pod) -> Cause | None:
        key, catalog = _dataset_of(pod), self._framework.snapshot.catalog
        if not key or key in catalog.of(Dataset):
            return None
        access = catalog.of(KindAccess).get("datasets.example.com")
        if access and access.forbidden:
            return Cause(Reason.REFUSED, f"Dataset {key} cannot be read: {access.problem}.")
        return Cause(Reason.REFUSED, f"Dataset {key} does not exist.")


class _Status(Wire, frozen=True):
    copies: dict[str, str] = msgspec.field(default_factory=dict)


class _Dataset(Wire, frozen=True):
    metadata: Metadata
    status: _Status = _Status()


def _decode(raw: bytes) -> Dataset:
    wire = msgspec.json.decode(raw, type=_Dataset)
    return Dataset(wire.metadata.key, wire.status.copies)


def _dataset_of(pod: Pod) -> str | None:
    name = pod.annotations.get(DATASET)
    return f"{pod.namespace}/{name}" if name else None


def _write(step: RequestCopy) -> list[Patch]:
    return [Patch(API, "datasets", step.dataset, {"spec": {"requests": {step.pod: step.node}}})]


def _withdraw(step: RequestCopy) -> RequestCopy:
    return RequestCopy(step.dataset, step.pod, None)


def _copy_at_once(step: RequestCopy, catalog: Catalog) -> list[Dataset]:
    copies = catalog.of(Dataset)[step.dataset].copies
    return [Dataset(step.dataset, {step.node: "Ready"} | copies)] if step.node else []


def _await_copy(context: BindContext, catalog: Catalog) -> Cause | None:
    key = context.extensions[NAME]
    dataset = catalog.of(Dataset).get(key)
    copy = dataset.copies.get(context.node) if dataset else "Failed"
    if copy == "Failed":
        return Cause(Reason.ERROR, f"Dataset {key} could not be copied to node {context.node}.")
    if copy != "Ready":
        return Cause(Reason.WAITING_FOR_VOLUMES, f"Dataset {key} is being copied.")
    return None
