"""The agent's own spec for the Container Device Interface, with one device for each card.

NVIDIA's toolkit knows where the driver's files are on the host, and has written that in a spec
whose device `all` has every card. The agent's spec is that one, with the cards taken apart.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import structlog
import yaml

from muster.agent.hardware import HardwareError

log = structlog.get_logger()

KIND = "muster.dev/gpu"
# The chart mounts this folder at the same path.
HOST_FOLDER = Path("/var/run/cdi")
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"

_FILE = "muster.dev-gpu.json"
# The GPU Operator's, and then that of a toolkit on the host.
_SOURCE_KINDS = ("management.nvidia.com/gpu", "nvidia.com/gpu")
_FOR_EVERY_CARD = re.compile("/dev/nvidia(ctl|-uvm|-uvm-tools|-modeset)")


class _Edits(msgspec.Struct, frozen=True, rename="camel"):
    env: list[str] = []
    device_nodes: list[dict[str, Any]] = []


class _Device(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    container_edits: _Edits


class _Source(msgspec.Struct, frozen=True, rename="camel"):
    cdi_version: str
    kind: str
    devices: list[_Device]
    container_edits: dict[str, Any] = {}  # Copied whole, with the fields that are unknown here.

    def __post_init__(self) -> None:
        msgspec.convert(self.container_edits, _Edits)

    @property
    def device_nodes(self) -> dict[str, dict[str, Any]]:
        """Those of the device `all`, by their path in a container."""
        edits = (device.container_edits for device in self.devices if device.name == "all")
        return {str(node.get("path")): node for each in edits for node in each.device_nodes}


class CdiSpec:
    """The file is never removed: a running pod needs it each time that a container restarts."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._source: _Source | None = None

    def write(self, minors: Mapping[str, int]) -> set[str]:
        """Bring the file up to date, given each card's minor number. Returns the cards in it."""
        # The toolkit's spec is away while its pod restarts, and the driver stays where it was.
        self._source = source = self._find_source() or self._source
        if source is None:
            raise HardwareError(
                f"{self._path.parent} has no readable CDI spec of the kind "
                f"{' or '.join(_SOURCE_KINDS)} with the device `all`, which NVIDIA's toolkit writes"
            )
        nodes = source.device_nodes
        devices = {
            uuid: {"name": uuid, "containerEdits": {"deviceNodes": [node]}}
            for uuid, minor in minors.items()
            if (node := nodes.get(f"/dev/nvidia{minor}"))
        }
        if not devices:
            raise HardwareError(f"the CDI spec {source.kind} has the device node of no card")
        spec = {
            "cdiVersion": source.cdi_version,
            "kind": KIND,
            "devices": list(devices.values()),
            "containerEdits": _common_edits(source),
        }
        try:
            if self._replace(json.dumps(spec, indent=1, default=str).encode()):
                missing = sorted(minors.keys() - devices.keys())
                log.info("wrote the CDI spec", source=source.kind, cards_left_out=missing)
        except OSError as error:
            raise HardwareError(f"cannot write {self._path}: {error.strerror}") from error
        return set(devices)

    def _find_source(self) -> _Source | None:
        found = {}
        for path in sorted(self._path.parent.glob("*")):
            if path.suffix in (".json", ".yaml") and path != self._path:
                try:
                    source = _parse(path.name, path.read_bytes())
                except OSError:
                    continue
                if source and source.device_nodes:
                    found[source.kind] = source
        return next((found[kind] for kind in _SOURCE_KINDS if kind in found), None)

    def _replace(self, content: bytes) -> bool:
        """A runtime may read the folder at any moment, but only files named .json or .yaml."""
        if self._path.exists() and self._path.read_bytes() == content:
            return False
        draft = self._path.with_suffix(".tmp")
        draft.write_bytes(content)
        draft.replace(self._path)
        return True


@lru_cache(maxsize=32)
def _parse(name: str, content: bytes) -> _Source | None:
    if b"nvidia.com/gpu" not in content:
        return None
    try:
        return msgspec.convert(yaml.safe_load(content), _Source)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        log.warning("cannot read a CDI spec", file=name, error=str(error))
        return None


def _common_edits(source: _Source) -> dict[str, Any]:
    edits = msgspec.convert(source.container_edits, _Edits)
    shared = {
        path: node for path, node in source.device_nodes.items() if _FOR_EVERY_CARD.fullmatch(path)
    }
    shared |= {str(node.get("path")): node for node in edits.device_nodes}
    # CUDA images set the variable to `all`, for which NVIDIA's runtime would add the other cards.
    others = [each for each in edits.env if not each.startswith(f"{VISIBLE_DEVICES}=")]
    env = [*others, f"{VISIBLE_DEVICES}=void"]
    return source.container_edits | {"env": env, "deviceNodes": list(shared.values())}
