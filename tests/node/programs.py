"""Fetches a container runtime from the machine's apt sources into the cache, installing nothing."""

import platform
import subprocess
import tempfile
from pathlib import Path

import platformdirs

_PACKAGES = ("busybox-static", "containerd", "runc")
RUNTIME = platformdirs.user_cache_path("muster") / f"container-runtime-{platform.machine()}"
SEARCH_PATH = ":".join(str(RUNTIME / folder) for folder in ("usr/bin", "usr/sbin", "bin"))


def fetch_runtime():
    """The folder is renamed into place, so one that exists is whole."""
    if RUNTIME.exists():
        return
    RUNTIME.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=RUNTIME.parent) as name:
        scratch = Path(name)
        # Package lists of its own: the machine's may be missing or stale, and are not ours.
        (scratch / "lists" / "partial").mkdir(parents=True)
        settings = (f"Dir::State::Lists={name}/lists", f"Dir::Cache={name}", "Acquire::Retries=3")
        apt = ["apt-get", "-qq", *(f"-o{each}" for each in (*settings, "APT::Sandbox::User=root"))]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", *_PACKAGES], cwd=scratch, check=True)
        for package in scratch.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, scratch / "root"], check=True)
        if not RUNTIME.exists():
            (scratch / "root").rename(RUNTIME)
