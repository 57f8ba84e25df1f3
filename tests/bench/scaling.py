"""What one run of `muster simulate` costs, measured from outside its process."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.bench.race import RaceError
from tests.support.manifests import gang, nodes
from tests.support.service import MUSTER

# On each node's account, 8 pods with a GPU and 22 with none, all in gangs.
_GANGS = ([1] * 8, [0] * 11, [0] * 11)


class Cost(NamedTuple):
    cpu_ms_per_pod: float
    memory_kib_per_pod: float


def simulate(node_count, pod_count):
    with tempfile.TemporaryDirectory() as folder:
        manifests, output = Path(folder, "cluster.json"), Path(folder, "output.json")
        _write(manifests, node_count, pod_count)
        with output.open("wb") as file:
            command = [MUSTER, "simulate", "-f", manifests, "-o", "json"]
            with subprocess.Popen(command, stdout=file) as process:
                _, status, usage = os.wait4(process.pid, 0)
        if status or output.read_text().count('"gpu-') != pod_count:
            raise RaceError("muster simulate did not place every pod")
    cpu_ms = 1000 * (usage.ru_utime + usage.ru_stime)
    return Cost(cpu_ms / pod_count, usage.ru_maxrss / pod_count)


def _write(path, node_count, pod_count):
    """Object by object, since a child's peak memory starts from that of its parent."""
    with path.open("w") as file:
        file.write('{"kind": "List", "apiVersion": "v1", "items": [')
        for number, node in enumerate(nodes(node_count, 8)):
            node["metadata"]["name"] = f"gpu-{number}"
            file.write(("," if number else "") + json.dumps(node))
        for number in range(len(_GANGS) * pod_count // sum(map(len, _GANGS))):
            sizes = _GANGS[number % len(_GANGS)]
            for pod in gang(f"job{number}", sizes, requests={"cpu": 1, "memory": "2Gi"}):
                file.write("," + json.dumps(pod))
        file.write("]}")
