"""Finds what keeps the agent's pods off sliced nodes, and what else hands out their cards."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator

from muster.cli.doctor.findings import Finding, Status
from muster.cli.doctor.objects import PAUSED, DaemonSet, agent_daemon_sets, list_all
from muster.kube.reading import Reader
from muster.model.errors import counted, listed
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.wire import Wire

# By a part of the API server's refusal.
_REMEDIES = {
    "insufficient quota to match these scopes": "Set the Helm value criticalPodQuota=true.",
    "security context constraint": "Let its account use the constraint privileged.",
    "violates PodSecurity": "Label its namespace pod-security.kubernetes.io/enforce=privileged.",
    "RuntimeClass": "Install NVIDIA's toolkit first, or change agent.runtimeClassName.",
}
# The DaemonSets of the GPU Operator, of GKE and of the plugin's own chart, but not their helpers.
_NVIDIAS_PLUGIN = re.compile(r"nvidia-(gpu-)?device-plugin(?!.*(discovery|mps-control))")
_OPERATOR_SWITCH = "nvidia.com/gpu.deploy.device-plugin"
_GKE_SWITCH = "gke-no-default-nvidia-gpu-device-plugin"


class _Event(Wire, frozen=True):
    message: str = ""
    last_timestamp: str | None = None


class _Events(Wire, frozen=True):
    items: list[_Event]


class _SliceSpec(Wire, frozen=True):
    driver: str
    node_name: str = ""


class _ResourceSlice(Wire, frozen=True):
    spec: _SliceSpec


async def check_agent_pods(reader: Reader, sliced: list[Node]) -> AsyncIterator[Finding]:
    for agent in await agent_daemon_sets(reader) if sliced else ():
        name, status = agent.metadata.key, agent.status
        for key, value in agent.spec.template.spec.node_selector.items():
            if nodes := [n.name for n in sliced if n.labels.get(key) not in (value, PAUSED)]:
                message = f"agent.nodeSelector needs {key}={value}, so no agent runs on"
                yield Finding(Status.FAILED, f"{message} {listed(nodes)}.", nodes)
        lacks_pods = status.current_number_scheduled < status.desired_number_scheduled
        if lacks_pods and (refusal := await _last_refusal(reader, agent)):
            remedy = next((text for part, text in _REMEDIES.items() if part in refusal), "")
            message = f"The pods of {name} are refused: {refusal.rstrip('.')}. {remedy}"
            yield Finding(Status.FAILED, message.rstrip(), [name])
        if (old := status.current_number_scheduled - status.updated_number_scheduled) > 0:
            message = (
                f"{name} has {counted(old, 'pod')} from before its last upgrade. "
                "Drain each one's node, then delete the pod."
            )
            yield Finding(Status.WARNING, message, [name])


async def check_drivers(
    reader: Reader, sliced: list[Node], pods: list[Pod]
) -> AsyncIterator[Finding]:
    """The agent stands aside for NVIDIA's device plugin, but cannot see its DRA driver."""
    by_name = {node.name: node for node in sliced}
    by_remedy: dict[str, set[str]] = defaultdict(set)
    for pod in pods:
        owners = (owner.name for owner in pod.owners if owner.kind == "DaemonSet")
        if pod.node in by_name and not pod.finished and any(map(_NVIDIAS_PLUGIN.search, owners)):
            by_remedy[_how_to_stop_plugin(by_name[pod.node])].add(pod.node)
    for remedy, names in by_remedy.items():
        message = f"NVIDIA's device plugin runs on {listed(sorted(names))}, so the agent cannot."
        yield Finding(Status.FAILED, f"{message} {remedy}", sorted(names))
    if not sliced:
        return
    slices = await list_all(reader, "resource.k8s.io/v1", "resourceslices", _ResourceSlice)
    published = {each.spec.node_name for each in slices if each.spec.driver == "gpu.nvidia.com"}
    if both := sorted(published & by_name.keys()):
        message = (
            f"NVIDIA's DRA driver offers the cards of {listed(both)}, which the agent slices, so "
            "a card can be given out twice. Keep the driver off sliced nodes."
        )
        yield Finding(Status.FAILED, message, both)


def _how_to_stop_plugin(node: Node) -> str:
    if node.labels.get(_OPERATOR_SWITCH) == "true":
        return f"Drain the GPU pods, and set the label {_OPERATOR_SWITCH}=false."
    if "cloud.google.com/gke-accelerator" in node.labels:
        return f"Give the node pool the label {_GKE_SWITCH}=true."
    return "Keep its DaemonSet off sliced nodes, by node affinity."


async def _last_refusal(reader: Reader, agent: DaemonSet) -> str:
    namespace = agent.metadata.namespace
    events = await reader.fetch(
        f"/api/v1/namespaces/{namespace}/events",
        _Events,
        f"list events in the namespace {namespace}",
        fieldSelector=f"involvedObject.uid={agent.metadata.uid},reason=FailedCreate",
    )
    ordered = sorted(events.items if events else (), key=lambda each: each.last_timestamp or "")
    return ordered[-1].message.removeprefix("Error creating: ") if ordered else ""
