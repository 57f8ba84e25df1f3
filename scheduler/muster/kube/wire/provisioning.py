"""Reads ProvisioningRequests, and builds them with their PodTemplates."""

from typing import Any

import msgspec

from muster.model.constraints import ANY_ADDRESS, PodTerm, Shape, SpreadConstraint
from muster.model.gangs import Dialect
from muster.model.provisioning import (
    NAME_PREFIX,
    PROVISIONING_API,
    Outcome,
    PodSet,
    ProvisioningClass,
    ProvisioningRequest,
    Purpose,
)
from muster.model.resources import CPU, PODS
from muster.model.selectors import LabelSelector
from muster.model.wire import PartialObject, Raw, Wire
from muster.state.effects import RequestNodes

_PURPOSE = "muster.dev/provisioning"
_LONGEST_REMARK = 300
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# The first of these conditions that is true decides.
_OUTCOMES = {
    "Failed": Outcome.FAILED,
    "CapacityRevoked": Outcome.CAPACITY_REVOKED,
    "BookingExpired": Outcome.BOOKING_EXPIRED,
    "Provisioned": Outcome.PROVISIONED,
    "Accepted": Outcome.ACCEPTED,
}


class _Reference(Wire, frozen=True):
    name: str = ""


class _PodSet(Wire, frozen=True):
    count: int
    pod_template_ref: _Reference


class _Spec(Wire, frozen=True):
    provisioning_class_name: str
    pod_sets: tuple[_PodSet, ...]
    parameters: dict[str, str] | None = None


class _Condition(Wire, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class _Status(Wire, frozen=True):
    conditions: tuple[_Condition, ...] | None = None


class _Body(Wire, frozen=True):
    spec: _Spec
    status: _Status = _Status()


def read_provisioning_request(raw: Raw) -> ProvisioningRequest:
    """Of a request that is not as Muster makes them, only the name is read."""
    metadata = msgspec.json.decode(raw, type=PartialObject).metadata
    try:
        purpose = msgspec.json.decode(metadata.annotations.get(_PURPOSE, ""), type=Purpose)
        body = msgspec.json.decode(raw, type=_Body)
    except (msgspec.DecodeError, RecursionError):
        return ProvisioningRequest(metadata.key)
    gang, spec = purpose.gang, body.spec
    if (
        metadata.deletion_timestamp
        or not metadata.name.startswith(NAME_PREFIX)
        or gang.namespace != metadata.namespace
        or gang.dialect is Dialect.NONE
        or {owner.kind for owner in metadata.owner_references} != {"Pod"}
    ):
        return ProvisioningRequest(metadata.key)
    conditions = {each.type: each for each in body.status.conditions or ()}
    met = (name for name in _OUTCOMES if conditions.get(name, _Condition()).status == "True")
    name = next(met, "")
    outcome = _OUTCOMES.get(name, Outcome.CREATED)
    # While an autoscaler keeps trying, it says why on a Provisioned that is false.
    under_way = outcome in (Outcome.CREATED, Outcome.ACCEPTED)
    said = conditions.get("Provisioned" if under_way else name, _Condition())
    return ProvisioningRequest(
        metadata.key,
        metadata.uid,
        purpose,
        metadata.created,
        tuple(owner.uid for owner in metadata.owner_references),
        ProvisioningClass(spec.provisioning_class_name, spec.parameters or {}),
        tuple(each.pod_template_ref.name for each in spec.pod_sets),
        tuple(each.count for each in spec.pod_sets),
        outcome,
        *(" ".join(text[:_LONGEST_REMARK].split()) for text in (said.reason, said.message)),
    )


def manifests_for(effect: RequestNodes, name: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The PodTemplates, and the request. They are collected once all their owners have gone."""
    owners = [
        {"apiVersion": "v1", "kind": "Pod", "name": p.name, "uid": p.uid} for p in effect.owners
    ]
    metadata = {
        "namespace": effect.purpose.gang.namespace,
        "labels": {"app.kubernetes.io/managed-by": "muster"},
        "ownerReferences": owners,
    }
    sets = {f"{name}-{index}": each for index, each in enumerate(effect.pod_sets)}
    templates = [
        {
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "metadata": {"name": key, **metadata},
            "template": _template(each),
        }
        for key, each in sets.items()
    ]
    purpose = {_PURPOSE: msgspec.json.encode(effect.purpose).decode()}
    return templates, {
        "apiVersion": PROVISIONING_API,
        "kind": "ProvisioningRequest",
        "metadata": {"name": name, "annotations": purpose, **metadata},
        "spec": {
            "provisioningClassName": effect.provisioning.class_name,
            "parameters": effect.provisioning.parameters,
            "podSets": [{"podTemplateRef": {"name": k}, "count": e.count} for k, e in sets.items()],
        },
    }


def _template(pod_set: PodSet) -> dict[str, Any]:
    """Made from what Muster itself places by, since a later stage has no pod to copy yet.

    That also has the node affinity of the PodGroup, and none of a pod's commands or secrets.
    """
    shape = pod_set.shape
    spec = {
        "containers": [_container(shape)],
        "priority": pod_set.priority,
        "nodeSelector": {each.key: each.values[0] for each in shape.node_selector.requirements},
        "affinity": _affinity(shape),
        "tolerations": shape.tolerations,
        "topologySpreadConstraints": [_spread(each) for each in shape.spread],
        "volumes": [
            {"name": f"claim-{index}", "persistentVolumeClaim": {"claimName": claim.name}}
            for index, claim in enumerate(shape.claims)
        ],
    }
    stated = {key: msgspec.to_builtins(value) for key, value in spec.items() if value}
    return {"metadata": {"labels": pod_set.labels}, "spec": stated}


def _container(shape: Shape) -> dict[str, Any]:
    """One container asks for all that the pod does, with its init containers and its overhead."""
    amounts = {k: f"{n}m" if k == CPU else str(n) for k, n in shape.requests if k != PODS}
    ports = [
        {"containerPort": each.number, "hostPort": each.number, "protocol": each.protocol}
        | ({} if each.address == ANY_ADDRESS else {"hostIP": each.address})
        for each in dict.fromkeys(shape.host_ports)
    ]
    resources = {"requests": amounts, "limits": amounts}
    return {"name": "main", "image": "pause", "resources": resources, "ports": ports}


def _affinity(shape: Shape) -> dict[str, Any]:
    nodes = shape.required_nodes
    rules = {
        "nodeAffinity": None if nodes is None else {"nodeSelectorTerms": nodes},
        "podAffinity": [_term(each) for each in shape.affinity],
        "podAntiAffinity": [_term(each) for each in shape.anti_affinity],
    }
    return {kind: {_REQUIRED: terms} for kind, terms in rules.items() if terms}


def _term(term: PodTerm) -> dict[str, Any]:
    return {
        "topologyKey": term.topology_key,
        "labelSelector": _selector(term.selector),
        "namespaces": sorted(term.namespaces),
        "namespaceSelector": _selector(term.namespace_selector),
    }


def _spread(spread: SpreadConstraint) -> dict[str, Any]:
    return {
        "topologyKey": spread.topology_key,
        "labelSelector": _selector(spread.selector),
        "maxSkew": spread.max_skew,
        "minDomains": spread.min_domains,
        "whenUnsatisfiable": "DoNotSchedule",
        "nodeAffinityPolicy": "Honor" if spread.honours_node_affinity else "Ignore",
        "nodeTaintsPolicy": "Honor" if spread.honours_taints else "Ignore",
    }


def _selector(selector: LabelSelector | None) -> dict[str, Any] | None:
    return None if selector is None else {"matchExpressions": selector.requirements}
