"""Finding and caching the control plane's programs, with the download itself replaced."""

import sys
from concurrent.futures import ThreadPoolExecutor

import platformdirs
import pytest
import rattler
from rattler.exceptions import GatewayError, SolverError

from muster.sandbox.binaries import BinariesUnavailableError, find_binary


@pytest.fixture(autouse=True)
def installs(tmp_path, monkeypatch):
    prefixes = []

    async def solve(*args, **options):
        return []

    async def install(records, prefix, **options):
        prefixes.append(prefix)
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin" / "etcd").touch()

    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(rattler, "solve", solve)
    monkeypatch.setattr(rattler, "install", install)
    return prefixes


def test_concurrent_users_share_one_fetch(installs, capsys):
    with ThreadPoolExecutor(4) as pool:
        (binary,) = set(pool.map(find_binary, ["etcd"] * 4))

    assert binary.exists()
    assert len(installs) == 1
    assert capsys.readouterr().err.count("Fetching etcd") == 1


def test_a_broken_fetch_is_not_taken_for_a_whole_one(installs, monkeypatch):
    install = rattler.install

    async def fail_late(*args, **options):
        await install(*args, **options)
        raise GatewayError("connection reset")

    with monkeypatch.context() as patch:
        patch.setattr(rattler, "install", fail_late)
        with pytest.raises(BinariesUnavailableError):
            find_binary("etcd")

    assert find_binary("etcd").exists()
    assert len(installs) == 2


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (SolverError("no candidates"), r"conda-forge has no etcd 3 for \w+ on \w+"),
        (GatewayError("offline\n\nCaused by: dns"), "cannot fetch etcd from conda-forge: offline"),
    ],
)
def test_a_failed_fetch_says_why(monkeypatch, error, line):
    async def solve(*args, **options):
        raise error

    monkeypatch.setattr(rattler, "solve", solve)

    with pytest.raises(BinariesUnavailableError, match=f"^{line}$"):
        find_binary("etcd")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)

    with pytest.raises(BinariesUnavailableError, match=r"muster-scheduler\[demo\]"):
        find_binary("etcd")


def test_kubebuilder_assets_come_first(installs, tmp_path, monkeypatch):
    (tmp_path / "etcd").touch(mode=0o755)
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))

    assert find_binary("etcd") == tmp_path / "etcd"
    assert not installs


def test_mistyped_kubebuilder_assets_are_not_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path / "absent"))

    with pytest.raises(BinariesUnavailableError, match="absent is not a folder"):
        find_binary("etcd")
