import io
import json
import subprocess
import sys

import pytest
import yaml

from muster.cli.main import main


@pytest.fixture
def muster(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, which is far quicker, and in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def run(*args, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["muster", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(args, ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def simulate(muster):
    """Takes manifests, or the bytes of a file, and gives each pod's JSON by its name."""

    def run(manifests, *args):
        data = manifests if isinstance(manifests, bytes) else yaml.dump_all(manifests).encode()
        result = muster("simulate", "-f", "-", "-o", "json", *args, stdin=data)
        assert result.returncode == 0, result.stderr
        return {each["name"]: each for each in json.loads(result.stdout)["pods"]}

    return run
