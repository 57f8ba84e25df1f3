"""Compares the agent's DaemonSet with the ClusterPolicy of NVIDIA's GPU Operator."""

import re
from collections.abc import AsyncIterator, Iterator

from muster.cli.doctor.findings import Finding, Status
from muster.cli.doctor.objects import PAUSED, DaemonSet, agent_daemon_sets, list_all
from muster.kube.reading import Reader
from muster.model.nodes import Node
from muster.model.wire import Metadata, Wire

_CLIENT = "nvidia.com/gpu.deploy.client"
_NRI_ANNOTATION = "nvidia.cdi.k8s.io/container.agent"
_NRI_NAMESPACES = "NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES"
# Before this release, NVIDIA's runtime stayed the nodes' default and served variables under CDI.
_CDI_ONLY_SINCE = (25, 10)


class _Variable(Wire, frozen=True):
    name: str
    value: str = ""


class _Component(Wire, frozen=True):
    enabled: bool = True
    env: tuple[_Variable, ...] = ()


class _Cdi(Wire, frozen=True):
    enabled: bool = False
    nri_plugin_enabled: bool = False


class _Operator(Wire, frozen=True):
    runtime_class: str = "nvidia"


class _Spec(Wire, frozen=True):
    cdi: _Cdi = _Cdi()
    driver: _Component = _Component()
    toolkit: _Component = _Component()
    operator: _Operator = _Operator()


class _Status(Wire, frozen=True):
    namespace: str = ""


class _ClusterPolicy(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()

    @property
    def is_cdi_only(self) -> bool:
        label = self.metadata.labels.get("app.kubernetes.io/version", "")
        version = tuple(map(int, re.findall("[0-9]+", label)[:2])) or _CDI_ONLY_SINCE
        return self.spec.cdi.enabled and version >= _CDI_ONLY_SINCE


async def check_gpu_operator(reader: Reader, sliced: list[Node]) -> AsyncIterator[Finding]:
    if not sliced:
        return
    for policy in await list_all(reader, "nvidia.com/v1", "clusterpolicies", _ClusterPolicy):
        for agent in await agent_daemon_sets(reader):
            if agent.flag("--pretend-gpus"):
                continue
            # A toolkit that the Operator did not install has settings that cannot be seen.
            found = [*_toolkit(policy, agent)] if policy.spec.toolkit.enabled else []
            found += _driver_upgrades(agent, sliced) if policy.spec.driver.enabled else ()
            for status, message in found:
                yield Finding(status, message, [agent.metadata.key])


def _toolkit(policy: _ClusterPolicy, agent: DaemonSet) -> Iterator[tuple[Status, str]]:
    spec, template = policy.spec, agent.spec.template
    strategy = agent.flag("--device-list-strategy") or "envvar"
    if policy.is_cdi_only and not strategy.startswith("cdi-"):
        message = f"The GPU Operator uses CDI, so the strategy {strategy} gives containers no card."
        yield Status.FAILED, f"{message} Set agent.deviceListStrategy=cdi-cri."
    elif not spec.cdi.enabled and strategy.startswith("cdi-"):
        message = f"The GPU Operator has CDI off, and the strategy {strategy} needs its spec."
        yield Status.WARNING, f"{message} Set agent.deviceListStrategy=envvar."

    no_driver = "The agent's pods get no driver"
    if not (spec.cdi.enabled and spec.cdi.nri_plugin_enabled):
        if policy.is_cdi_only and not template.spec.runtime_class_name:
            remedy = f"Set agent.runtimeClassName={spec.operator.runtime_class}"
            yield Status.FAILED, f"{no_driver} from the nodes' default runtime. {remedy}."
    elif template.spec.runtime_class_name or _NRI_ANNOTATION not in template.metadata.annotations:
        remedy = "Set agent.nriAnnotations=true, and no agent.runtimeClassName"
        yield Status.FAILED, f"{no_driver} from the GPU Operator's NRI plugin. {remedy}."
    else:
        listed = (each.value for each in spec.toolkit.env if each.name == _NRI_NAMESPACES)
        allowed = {policy.status.namespace, *map(str.strip, ",".join(listed).split(","))}
        if (namespace := agent.metadata.namespace) not in allowed:
            remedy = f"Add it to {_NRI_NAMESPACES} in the Operator's toolkit.env"
            yield Status.FAILED, f"{no_driver} in the namespace {namespace}. {remedy}."


def _driver_upgrades(agent: DaemonSet, sliced: list[Node]) -> Iterator[tuple[Status, str]]:
    spec = agent.spec.template.spec
    if _CLIENT in spec.node_selector:
        return
    if any(_CLIENT in node.labels for node in sliced):
        message = "A driver upgrade does not wait for the agent, which holds the driver open."
        yield Status.WARNING, f'{message} Add {_CLIENT}: "true" to agent.nodeSelector.'
    elif PAUSED not in str(spec.affinity):
        message = "The agent would block a driver upgrade, since it never leaves its node."
        yield Status.WARNING, f"{message} Upgrade Muster's chart."
