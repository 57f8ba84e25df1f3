"""Reads the kinds that only `doctor` looks at: other projects' objects, and the agent's own."""

from typing import Any, TypeVar

import msgspec
from msgspec import structs

from muster.kube import kinds
from muster.kube.reading import Reader
from muster.model.wire import Metadata, Wire

T = TypeVar("T")

# What the GPU Operator puts in its labels of a node while it upgrades the driver there.
PAUSED = "paused-for-driver-upgrade"

_AGENT = {"app.kubernetes.io/name": "muster", "app.kubernetes.io/component": "agent"}


class _Container(Wire, frozen=True):
    args: tuple[str, ...] = ()


class _PodSpec(Wire, frozen=True):
    containers: tuple[_Container, ...]
    runtime_class_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Any = None


class _Annotated(Wire, frozen=True):
    annotations: dict[str, str] = {}


class _Template(Wire, frozen=True):
    spec: _PodSpec
    metadata: _Annotated = _Annotated()


class _Spec(Wire, frozen=True):
    template: _Template


class _Status(Wire, frozen=True):
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0
    updated_number_scheduled: int = 0


class DaemonSet(Wire, frozen=True):
    metadata: Metadata
    spec: _Spec
    status: _Status = _Status()

    def flag(self, name: str) -> str:
        """The value of one of the agent's flags, or else empty."""
        arguments = (each.partition("=") for each in self.spec.template.spec.containers[0].args)
        return next((value for flag, _, value in arguments if flag == name), "")


async def list_all(reader: Reader, api_version: str, plural: str, into: type[T]) -> list[T]:
    """In all namespaces. There are none if the cluster does not serve the kind."""
    kind = structs.replace(
        kinds.NODE, api_version=api_version, name=plural, plural=plural, custom=True
    )
    return await reader.objects(kind, msgspec.json.Decoder(into).decode)


async def agent_daemon_sets(reader: Reader) -> list[DaemonSet]:
    found = await list_all(reader, "apps/v1", "daemonsets", DaemonSet)
    return [each for each in found if _AGENT.items() <= each.metadata.labels.items()]
