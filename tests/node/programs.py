"""Fetches programs from the machine's apt sources into the cache, installing nothing."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

_CACHE = platformdirs.user_cache_path("muster")
RUNTIME = _CACHE / f"container-runtime-{platform.machine()}"
IMAGE_TOOLS = _CACHE / f"image-tools-{platform.machine()}"
BASE_FILES = _CACHE / f"image-base-{platform.machine()}"
SEARCH_PATH = ":".join(str(RUNTIME / folder) for folder in ("usr/bin", "usr/sbin", "bin"))
# Without them, each layer and each container is a copy of all the files of its image.
HAS_OVERLAYS = sys.platform == "linux" and "overlay" in Path("/proc/filesystems").read_text()

_WITH_DEPENDENCIES = ("install", "--yes", "--download-only", "--no-install-recommends")
_REQUESTS = {
    RUNTIME: ("download", "busybox-static", "containerd", "runc"),
    IMAGE_TOOLS: (*_WITH_DEPENDENCIES, "--reinstall", "buildah", "containernetworking-plugins"),
    # As for a machine that has nothing yet. Wheels may count on libstdc++.
    BASE_FILES: (
        *_WITH_DEPENDENCIES,
        "-oDir::State::status=/dev/null",
        *("base-files", "dash", "libstdc++6", "python3-venv"),
    ),
}


def fetch(*folders):
    """Each folder is renamed into place, so one that exists is whole."""
    missing = [folder for folder in folders if not folder.exists()]
    if not missing:
        return
    _CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_CACHE) as name:
        scratch = Path(name)
        # Package lists of its own: the machine's may be missing or stale, and are not ours.
        (scratch / "lists" / "partial").mkdir(parents=True)
        (scratch / "partial").mkdir()
        settings = (
            f"Dir::State::Lists={name}/lists",
            f"Dir::Cache={name}",
            f"Dir::Cache::Archives={name}",
            "Debug::NoLocking=true",
            "Acquire::Retries=3",
            "APT::Sandbox::User=root",
        )
        apt = ["apt-get", "-qq", *(f"-o{each}" for each in settings)]
        subprocess.run([*apt, "update"], check=True)
        for folder in missing:
            subprocess.run([*apt, *_REQUESTS[folder]], cwd=scratch, check=True)
            for package in sorted(scratch.glob("*.deb")):
                subprocess.run(["dpkg", "-x", package, scratch / folder.name], check=True)
                package.unlink()
            if not folder.exists():
                (scratch / folder.name).rename(folder)
