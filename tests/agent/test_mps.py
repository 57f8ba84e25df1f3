"""The MPS daemons' keeper, with a script in the place of NVIDIA's program."""

import errno
import os
import signal

import anyio
import psutil
import pytest
from msgspec.structs import replace

from muster.agent import mps, shared_folders
from muster.agent.devices import grant
from muster.agent.hardware import PretendHardware
from tests.support.command import ROOT
from tests.support.waiting import eventually


@pytest.fixture
def daemons(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{ROOT}/tests/support/bin:{os.environ['PATH']}")
    monkeypatch.setattr(mps, "_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(shared_folders, "_SELINUX", tmp_path / "selinux")
    return mps.Daemons(tmp_path)


async def test_each_card_has_a_daemon_for_all_users_that_is_replaced_if_it_dies(daemons, tmp_path):
    hardware = PretendHardware("n1", [16, 16])
    first, second = (card.uuid for card in await hardware.cards())
    pipes = tmp_path / first / "pipes"
    assert not await daemons.answers(first)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(daemons.run, hardware)
        await eventually(lambda: daemons.answers(first))
        await eventually(lambda: daemons.answers(second))
        assert (pipes / "started").read_text() == f"{first} -f -multiuser-server\n"
        assert {each.stat().st_mode & 0o777 for each in (pipes, tmp_path / "shm")} == {0o777}
        await daemons.stop_idle_server(first)
        assert (pipes / "commands").read_text() == "shutdown_server 4242\n"

        pid = (pipes / "pid").read_text()
        os.kill(int(pid), signal.SIGKILL)
        await eventually(lambda: (pipes / "pid").read_text() not in ("", pid))
        await eventually(lambda: daemons.answers(first))
        assert daemons.is_multi_user(first)
        tasks.cancel_scope.cancel()
    assert not psutil.pid_exists(int((pipes / "pid").read_text()))


async def test_a_card_from_before_volta_is_never_given_the_multi_user_flag(daemons, tmp_path):
    (card,) = await PretendHardware("n1", [16]).cards()

    class Pascal:
        async def cards(self):
            return (replace(card, multi_user=False),)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(daemons.run, Pascal())
        await eventually(lambda: daemons.answers(card.uuid))
        assert (tmp_path / card.uuid / "pipes/started").read_text() == f"{card.uuid} -f\n"
        assert not daemons.is_multi_user(card.uuid)
        tasks.cancel_scope.cancel()


async def test_under_selinux_no_daemon_runs_until_its_folders_are_labelled(
    daemons, tmp_path, monkeypatch
):
    hardware = PretendHardware("n1", [16])
    (card,) = await hardware.cards()
    labels, errors = {}, [errno.EACCES, errno.EACCES]

    def set_label(path, name, value):
        assert not (tmp_path / card.uuid / "pipes/started").exists()
        if errors:
            raise OSError(errors.pop(), "refused")
        labels[path] = name, value

    (tmp_path / "selinux").mkdir()
    monkeypatch.setattr(os, "setxattr", set_label, raising=False)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(daemons.run, hardware)
        await eventually(lambda: daemons.answers(card.uuid))
        tasks.cancel_scope.cancel()
    label = "security.selinux", b"system_u:object_r:container_file_t:s0"
    assert labels == {tmp_path / card.uuid / "pipes": label, tmp_path / "shm": label}


def test_a_slice_is_led_to_its_cards_daemon_and_a_whole_card_is_not(daemons, tmp_path):
    sliced = grant("nvidia.com/gpu-4gb", ["GPU-a::4gb::1"], daemons)
    variables = {each.name: each.value for each in sliced.variables}
    assert {each.container_path: each.host_path for each in sliced.mounts} == {
        variables["CUDA_MPS_PIPE_DIRECTORY"]: str(tmp_path / "GPU-a" / "pipes"),
        "/dev/shm": str(tmp_path / "shm"),
    }
    whole = grant("nvidia.com/gpu", ["GPU-a", "GPU-b"], daemons)
    assert ([each.value for each in whole.variables], whole.mounts) == (["GPU-a,GPU-b"], ())
