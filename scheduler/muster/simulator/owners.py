"""Reads the manifests that own pods: Jobs, Deployments, StatefulSets and operators' kinds."""

import copy
from collections.abc import Callable, Container
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import structs

from muster.kube.wire.jobs import read_job
from muster.model.wire import Metadata, Wire
from muster.simulator.controllers.base import NewPod, OwnerSpec
from muster.simulator.controllers.job_specs import read_job_spec
from muster.simulator.controllers.operated import ApiServer, OperatedSpec
from muster.simulator.controllers.replica_sets import ReplicaSetFields, ReplicaSetSpec
from muster.simulator.controllers.stateful_sets import StatefulSetFields, StatefulSetSpec
from muster.simulator.manifests import Manifest
from muster.state.events import Event

APPS = ("Deployment", "ReplicaSet", "StatefulSet")
_MOST_PODS_AT_ONCE = 100_000

F = TypeVar("F")


class _Object(Wire, Generic[F], frozen=True):
    metadata: Metadata
    spec: F


class _Operated(_Object[dict[str, Any]], frozen=True):
    status: dict[str, Any] = {}


class _TemplateMetadata(Wire, frozen=True):
    labels: dict[str, Any] = {}


class _TemplateSpec(Wire, frozen=True):
    volumes: tuple[dict[str, Any], ...] = ()


class _Template(Wire, frozen=True):
    spec: _TemplateSpec
    metadata: _TemplateMetadata = _TemplateMetadata()


class _Templated(Wire, frozen=True):
    template: _Template


def read_owner(
    manifest: Manifest,
    deployments: Container[str],
    admit_pod: Callable[[Manifest, list[Manifest]], list[Event]],
) -> OwnerSpec | None:
    """None for a ReplicaSet of one of the `deployments`. `admit_pod` takes a pod and its claims."""
    body = manifest.body
    if not isinstance(body.get("spec"), dict) or "template" not in body["spec"]:
        if manifest.kind == "Job" and (body.get("status") or body.get("spec", {}).get("suspend")):
            return None  # Enough to say how large a gang is.
        raise manifest.error("it has no spec.template")
    try:
        metadata = msgspec.convert(body, _Object[_Templated]).metadata
        spec, at_once = _spec(manifest, metadata)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise manifest.error(error) from error
    parents = (each.name for each in metadata.owner_references if each.kind == "Deployment")
    if manifest.kind == "ReplicaSet" and any(
        f"{metadata.namespace}/{name}" in deployments for name in parents
    ):
        return None
    if at_once > _MOST_PODS_AT_ONCE:
        raise manifest.error(f"it runs more than {_MOST_PODS_AT_ONCE:,} pods at once")

    def template(new: NewPod) -> list[Event]:
        pod, claims = _pod(manifest, new)
        stored = new.webhook(pod.body) if new.webhook else pod.body
        return admit_pod(Manifest(pod.source, stored), claims) if stored else []

    return structs.replace(spec, template=template, manifest=manifest)


def read_operated(manifest: Manifest, api: ApiServer) -> OperatedSpec:
    """Its operator checks the rest."""
    try:
        metadata = msgspec.convert(manifest.body, _Operated).metadata
    except (msgspec.ValidationError, UnicodeError) as error:
        raise manifest.error(error) from error
    common = metadata.key, manifest.kind, metadata.uid, metadata.created
    return OperatedSpec(*common, manifest=manifest, api=api)


def _spec(manifest: Manifest, metadata: Metadata) -> tuple[OwnerSpec, int]:
    """It comes with the number of pods that the owner runs at once."""
    common = metadata.key, manifest.kind, metadata.uid, metadata.created
    deleted = metadata.deletion_timestamp is not None
    if manifest.kind == "Job":
        job = read_job(raw := msgspec.json.encode(manifest.body))
        return read_job_spec(raw), job.concurrency if job.active or job.workload else 0
    if manifest.kind == "StatefulSet":
        fields = msgspec.convert(manifest.body, _Object[StatefulSetFields]).spec
        ordered = fields.pod_management_policy == "OrderedReady"
        ordinals = range(0) if deleted else fields.numbers
        return StatefulSetSpec(*common, ordinals=ordinals, ordered=ordered), len(ordinals)
    replicas = msgspec.convert(manifest.body, _Object[ReplicaSetFields]).spec.replicas
    return ReplicaSetSpec(*common, replicas=0 if deleted else replicas), replicas


def _pod(owner: Manifest, new: NewPod) -> tuple[Manifest, list[Manifest]]:
    """A pod of the owner's template, and the claims of a StatefulSet's pod."""
    spec, namespace = owner.body["spec"], owner.metadata["namespace"]
    source = f"{owner.source}: {owner.label}"
    pod = Manifest(source, copy.deepcopy(spec["template"]) | {"kind": "Pod"})
    pod.metadata.update(
        name=new.name,
        namespace=namespace,
        uid=new.uid,
        creationTimestamp=owner.metadata.get("creationTimestamp"),
        ownerReferences=[msgspec.to_builtins(new.owner)],
        labels=pod.metadata.get("labels", {}) | dict(new.labels),
    )
    claims = []
    for template in spec.get("volumeClaimTemplates", ()) if owner.kind == "StatefulSet" else ():
        volume = template["metadata"]["name"]
        name = f"{volume}-{new.name}"
        header = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
        claims.append(Manifest(source, copy.deepcopy(template) | header | {"status": {}}))
        claims[-1].metadata.update(name=name, namespace=namespace, uid=f"{new.owner.uid}/{name}")
        others = [v for v in pod.body["spec"].get("volumes", ()) if v.get("name") != volume]
        own = {"name": volume, "persistentVolumeClaim": {"claimName": name}}
        pod.body["spec"]["volumes"] = [*others, own]
    return pod, claims
