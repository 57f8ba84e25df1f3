"""The `muster` command as a process, and packages installed the way a user installs them."""

import io
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from muster.cli.main import main
from muster.framework import plugin
from tests.support.service import MUSTER, NO_SYSTEM_CAS

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"


def muster(*args, stdin="", env=None):
    """A `CompletedProcess` with text output."""
    return subprocess.run(
        [MUSTER, *args],
        input=stdin,
        env=os.environ | NO_SYSTEM_CAS | (env or {}),
        capture_output=True,
        text=True,
        timeout=180,
    )


def in_this_process(monkeypatch, capsys, args, stdin=""):
    """As `muster`, without the cost of a new interpreter."""
    monkeypatch.setattr(sys, "argv", ["muster", *map(str, args)])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main()
    return subprocess.CompletedProcess(args, ended.value.code, *capsys.readouterr())


def complaint(result):
    """The one line of a command that refused its input."""
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stderr.startswith("muster: ")
    return result.stderr


def install(project, target):
    """Build a project's wheel and install it alone into a folder, with no network."""
    offline = ["--isolated", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *offline, "--target", target, project], check=True, timeout=180)
    return target


@contextmanager
def on_the_path(site):
    """This process finds the entry points in a folder from `install`, and then forgets them."""
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.dict(plugin._plugins._registered),
        mock.patch.dict(plugin._actions._registered),
    ):
        patch.syspath_prepend(site)
        patch.setattr(plugin, "_installed", cache(plugin._installed.__wrapped__))
        yield site
