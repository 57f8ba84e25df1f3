"""Finds the control plane's programs, fetching them from conda-forge on first use.

Each package gets its own folder in the user's cache. The folder is built under a temporary name and
renamed under a lock, so an interrupted or concurrent fetch never leaves an incomplete one.
"""

import fcntl
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

import anyio

_CHANNEL = "conda-forge"
_SERVER = ("kubernetes-server", "1.34")
_PACKAGES = {
    "etcd": ("etcd", "3"),
    "kube-apiserver": _SERVER,
    "kube-controller-manager": _SERVER,
    "kube-scheduler": _SERVER,
    "kubelet": _SERVER,
    "kubectl": ("kubernetes-client", "1.34"),
    "helm": ("kubernetes-helm", "3"),
    "prometheus": ("prometheus", "2.34"),  # Only for tests.
}


class BinariesUnavailableError(Exception):
    """The control plane's programs are not available. The message is one line that says why."""


def find_binary(name: str) -> Path:
    """The program in $KUBEBUILDER_ASSETS, else in the cache. Not for use on an event loop."""
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        if not Path(assets).is_dir():
            raise BinariesUnavailableError(f"KUBEBUILDER_ASSETS={assets} is not a folder")
        if found := shutil.which(name, path=assets):
            return Path(found).absolute()

    require_demo_extra("platformdirs")
    import platformdirs

    package, version = _PACKAGES[name]
    prefix = platformdirs.user_cache_path("muster") / f"{package}-{version}-{platform.machine()}"
    if not prefix.exists():
        try:
            _fetch_once(package, version, prefix)
        except OSError as error:
            raise BinariesUnavailableError(f"cannot store {package}: {error}") from error
    if not (binary := prefix / "bin" / name).exists():
        raise BinariesUnavailableError(f"{name} is missing from {prefix}; delete that folder")
    return binary


def require_demo_extra(module: str) -> None:
    """Explain a missing optional dependency before an import of it would fail."""
    if importlib.util.find_spec(module) is None:
        raise BinariesUnavailableError(
            "a local control plane needs the demo extra: pip install 'muster-scheduler[demo]'"
        )


def _fetch_once(package: str, version: str, prefix: Path) -> None:
    require_demo_extra("rattler")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if prefix.exists():
            return
        print(f"Fetching {package} {version} into {prefix.parent}", file=sys.stderr)
        scratch = prefix.parent / "partial"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            anyio.run(_install, package, version, scratch)
            (scratch / "prefix").rename(prefix)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


async def _install(package: str, version: str, scratch: Path) -> None:
    import rattler
    from rattler.exceptions import SolverError

    show_progress = sys.stderr.isatty()
    try:
        records = await rattler.solve(
            [_CHANNEL],
            [f"{package} {version}.*"],
            gateway=rattler.Gateway(scratch.with_name("index"), show_progress=show_progress),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, scratch / "prefix", cache_dir=scratch / "packages", show_progress=show_progress
        )
    except SolverError as error:
        raise BinariesUnavailableError(
            f"{_CHANNEL} has no {package} {version} for {platform.system()} on {platform.machine()}"
        ) from error
    except Exception as error:  # rattler's errors have no common base
        cause = str(error).partition("\n")[0]
        raise BinariesUnavailableError(
            f"cannot fetch {package} from {_CHANNEL}: {cause}"
        ) from error
