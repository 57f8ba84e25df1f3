"""NVIDIA's own MPS control daemon, which needs no GPU until its first client comes."""

import os
import signal
import tempfile
from pathlib import Path

import anyio
import psutil
import pytest
from structlog.testing import capture_logs

from muster.agent import mps
from muster.agent.hardware import PretendHardware
from tests.node.isolate import ISOLATED
from tests.node.programs import MPS
from tests.support.waiting import eventually


@pytest.mark.parametrize("driver", MPS)
async def test_it_runs_for_one_user_keeps_probes_out_of_the_log_and_is_replaced(
    driver, monkeypatch
):
    if ISOLATED not in os.environ or not MPS[driver].exists():
        pytest.skip("on Debian, `make test-node` fetches NVIDIA's programs")
    monkeypatch.setenv("PATH", f"{MPS[driver]}/usr/bin:{os.environ['PATH']}")
    monkeypatch.setattr(mps, "_PAUSE_SECONDS", 0.1)
    hardware = PretendHardware("n1", [16])
    (card,) = await hardware.cards()

    def pids():
        return [each["pid"] for each in logs if each.get("flags") == ()]

    def lines():
        return [each["line"].rpartition("] ")[2] for each in logs if "line" in each]

    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder, capture_logs() as logs:
        daemons = mps.Daemons(Path(folder))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(daemons.run, hardware)
            await eventually(lambda: daemons.answers(card.uuid))
            assert not daemons.is_multi_user(card.uuid)

            await eventually(lambda: any(each.startswith("To connect") for each in lines()))
            before = lines()
            assert "Cannot find MPS control daemon process" in before
            for _ in range(3):
                assert await daemons.answers(card.uuid)
            await daemons.stop_idle_server(card.uuid)
            await eventually(lambda: lines() != before)
            assert lines() == [*before, "Cmd:get_server_list"]

            os.kill(pids()[0], signal.SIGKILL)
            await eventually(lambda: len(pids()) == 2)
            await eventually(lambda: daemons.answers(card.uuid))
            tasks.cancel_scope.cancel()
    assert not any(map(psutil.pid_exists, pids()))
