"""Finds the slices that Karpenter and Cluster Autoscaler will buy no node for."""

from collections.abc import AsyncIterator

from muster.cli.doctor.findings import Finding, Status
from muster.cli.doctor.objects import list_all
from muster.kube.reading import Reader
from muster.kube.wire.inventory import OPT_IN_LABELS
from muster.model.causes import Reason
from muster.model.errors import listed
from muster.model.pods import Pod
from muster.model.profiles import extract_profile_name
from muster.model.wire import Metadata, Quantities, Wire

_STATUS = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status"


class _Labelled(Wire, frozen=True):
    labels: dict[str, str] = {}


class _Template(Wire, frozen=True):
    metadata: _Labelled = _Labelled()


class _Spec(Wire, frozen=True):
    template: _Template = _Template()  # Of a NodePool.
    capacity: Quantities = {}  # Of a NodeOverlay.


class _Object(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()


async def check_autoscalers(reader: Reader, pods: list[Pod]) -> AsyncIterator[Finding]:
    waiting = [
        pod
        for pod in pods
        if not (pod.node or pod.finished) and any(map(extract_profile_name, pod.requests))
        if pod.unscheduled and pod.unscheduled[0] == Reason.UNSCHEDULABLE
    ]
    wanted = {name for pod in waiting for name in filter(extract_profile_name, pod.requests)}
    pools = [
        pool.metadata.name
        for pool in await list_all(reader, "karpenter.sh/v1", "nodepools", _Object)
        if "mps" in map(pool.spec.template.metadata.labels.get, OPT_IN_LABELS)
    ]
    if pools:
        overlays = await list_all(reader, "karpenter.sh/v1alpha1", "nodeoverlays", _Object)
        sizes = {name for e in overlays for name in filter(extract_profile_name, e.spec.capacity)}
        if unknown := sorted(wanted - sizes) or ([] if sizes else ["any slice"]):
            message = (
                f"Karpenter cannot tell that a node of {listed(pools)} would offer "
                f"{listed(unknown)}, so it buys none. Put the size in a NodeOverlay's capacity."
            )
            yield Finding(Status.WARNING, message, pools)
    elif waiting and await _has_cluster_autoscaler(reader):
        names, asked = sorted(map(str, waiting)), listed(sorted(wanted))
        message = (
            f"Pending: {listed(names)}. Cluster Autoscaler buys a node for {asked} only if a "
            "node group's template has that size, and no node seems to have it free."
        )
        yield Finding(Status.WARNING, message, names)


async def _has_cluster_autoscaler(reader: Reader) -> bool:
    return await reader.fetch(_STATUS, _Object, "read Cluster Autoscaler's status") is not None
