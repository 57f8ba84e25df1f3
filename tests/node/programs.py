"""Fetches programs into the cache through apt, installing nothing.

Most come from the machine's own sources. A containerd with CDI and NVIDIA's MPS programs, which may
not be redistributed, come from other parts of the machine's Debian mirror, by a private list.
"""

import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

_CACHE = platformdirs.user_cache_path("muster")
RUNTIME = _CACHE / f"container-runtime-{platform.machine()}"
IMAGE_TOOLS = _CACHE / f"image-tools-{platform.machine()}"
BASE_FILES = _CACHE / f"image-base-{platform.machine()}"
CONTAINERD = _CACHE / f"containerd-with-cdi-{platform.machine()}"
MPS = {driver: _CACHE / f"mps-{driver}-{platform.machine()}" for driver in (535, 550)}
SEARCH_PATH = ":".join(
    map(str, (CONTAINERD / "usr/bin", RUNTIME / "usr/bin", RUNTIME / "usr/sbin", RUNTIME / "bin"))
)
# Without them, each layer and each container is a copy of all the files of its image.
HAS_OVERLAYS = sys.platform == "linux" and "overlay" in Path("/proc/filesystems").read_text()

_WITH_DEPENDENCIES = ("install", "--yes", "--download-only", "--no-install-recommends")
_REQUESTS = {
    RUNTIME: ("download", "busybox-static", "runc"),
    CONTAINERD: ("download", "containerd"),  # Where there is no Debian mirror.
    IMAGE_TOOLS: (*_WITH_DEPENDENCIES, "--reinstall", "buildah", "containernetworking-plugins"),
    # As for a machine that has nothing yet. Wheels may count on libstdc++.
    BASE_FILES: (
        *_WITH_DEPENDENCIES,
        "-oDir::State::status=/dev/null",
        *("base-files", "dash", "libstdc++6", "python3-venv"),
    ),
}
_FROM_DEBIAN = {
    CONTAINERD: ("download", "containerd/trixie"),
    MPS[535]: ("download", "nvidia-cuda-mps/bookworm"),
    MPS[550]: ("download", "nvidia-cuda-mps/trixie"),
}
_DEBIAN_PARTS = ("bookworm non-free", "trixie main non-free")
_DEBIAN_OPTIONS = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages"


def fetch(*folders):
    """Each folder is renamed into place, so one that exists is whole. MPS needs Debian."""
    missing = {folder for folder in folders if not folder.exists()}
    mirror = missing and _debian_mirror()
    private = {each: _FROM_DEBIAN[each] for each in _FROM_DEBIAN if mirror and each in missing}
    own = {each: _REQUESTS[each] for each in _REQUESTS if each in missing and each not in private}
    sources = "".join(f"deb [{_DEBIAN_OPTIONS}] {mirror} {part}\n" for part in _DEBIAN_PARTS)
    with ThreadPoolExecutor() as pool:
        list(pool.map(_unpack, (own, private), (None, sources)))


def _debian_mirror():
    system = platform.freedesktop_os_release()
    if system["ID"] != "debian":
        return None
    wanted = (f"Release: {system.get('VERSION_CODENAME')}", "Component: main")
    command = ["apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)", *wanted]
    listed = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    return next((uri for uri in listed if uri.endswith("/debian/")), None)


def _unpack(requests, sources):
    if not requests:
        return
    _CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_CACHE) as name:
        scratch = Path(name)
        # Package lists of its own: the machine's may be missing or stale, and are not ours.
        (scratch / "lists" / "partial").mkdir(parents=True)
        (scratch / "partial").mkdir()
        settings = [
            f"Dir::State::Lists={name}/lists",
            f"Dir::Cache={name}",
            f"Dir::Cache::Archives={name}",
            "Debug::NoLocking=true",
            "Acquire::Retries=3",
            "APT::Sandbox::User=root",
        ]
        if sources:
            (scratch / "sources.list").write_text(sources)
            settings += f"Dir::Etc::SourceList={name}/sources.list", "Dir::Etc::SourceParts=-"
        apt = ["apt-get", "-qq", *(f"-o{each}" for each in settings)]
        subprocess.run([*apt, "update"], check=True)
        for folder, request in requests.items():
            subprocess.run([*apt, *request], cwd=scratch, check=True)
            for package in sorted(scratch.glob("*.deb")):
                subprocess.run(["dpkg", "-x", package, scratch / folder.name], check=True)
                package.unlink()
            if not folder.exists():
                (scratch / folder.name).rename(folder)
