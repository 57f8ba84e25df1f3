"""Writes the folder `released`, from what a released `muster` program does on a real API server.

    python -m tests.compat.record PATH_TO_RELEASED_MUSTER

Clusters hold what those files hold, so never edit them, or record them anew, to make a test pass.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import anyio

from muster.sandbox.control_plane import control_plane
from tests.compat import scene
from tests.support.cluster import open_cluster

COMMANDS = (
    *("", "run", "demo", "simulate", "explain", "doctor", "trace", "agent"),
    *("get gangs", "get gpus", "get queues"),
)
# Prints the names behind the import paths that the manual gives to plugins.
_LIST_IMPORTS = """
import json
import muster.framework
from muster.model import catalog, gpus, steps, storage

def subclasses(module, base):
    names = (k for k, v in vars(module).items() if isinstance(v, type) and issubclass(v, base))
    return [name for name in names if getattr(module, name).__module__ == module.__name__]

print(json.dumps({
    "muster.framework": muster.framework.__all__,
    "muster.model.catalog": subclasses(catalog, catalog.Entry),
    "muster.model.gpus": [gpus.GPU.__name__, gpus.SlicedNode.__name__],
    "muster.model.steps": subclasses(steps, steps.Step),
    "muster.model.storage": subclasses(storage, catalog.Entry),
}))
"""


def flags_in(help_text):
    options = re.findall(r"^  (-\S.*?)(?:  |$)", help_text, re.MULTILINE)
    return sorted({flag for each in options for flag in re.findall(r"(?<![\w-])-[\w-]+", each)})


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _write(name, entries):
    """One line for each object or output, which keeps the files short."""
    if isinstance(entries, dict):
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        text = "{\n" + ",\n".join(lines) + "\n}\n"
    else:
        text = "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"
    (scene.RELEASED / name).write_text(text)


async def _record(plane, program):
    async with open_cluster(plane) as cluster:
        objects, outputs = await scene.play(cluster, program)
        cluster.programs.clear()
    _write("objects.json", objects)
    _write("outputs.json", outputs)
    stored = scene.RELEASED / "objects.json"
    interface = {
        "simulate": await scene.printed(program, "simulate", "-f", stored),
        "flags": {each: flags_in(_output(program, *each.split(), "--help")) for each in COMMANDS},
        "imports": json.loads(_output(program.with_name("python"), "-c", _LIST_IMPORTS)),
    }
    _write("interface.json", interface)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with control_plane() as plane:
        anyio.run(_record, plane, Path(sys.argv[1]).absolute())
