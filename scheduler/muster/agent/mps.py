"""NVIDIA's Multi-Process Service: one daemon for each card, and the way to it from a container.

The daemons and the device plugin run in separate process trees, and share only a folder.
No card is put in exclusive mode, so a pod that has a card whole uses it directly, without MPS.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import anyio
import structlog

from muster.agent.hardware import Hardware, HardwareError
from muster.agent.protocol import Grant, Mount, Variable

log = structlog.get_logger()

# The chart mounts this folder at the same path, and its `shm` as the daemons' /dev/shm.
HOST_FOLDER = Path("/run/muster")

_CONTROL = "nvidia-cuda-mps-control"
_PIPES_IN_CONTAINER = "/run/muster-mps"
_ANSWER_SECONDS = 5
_PAUSE_SECONDS = 2
# Starting a server keeps a daemon busy for a while, and replacing one is hard on its clients.
_MOST_MISSED_PROBES = 10
_OPEN_TO_ALL_USERS = 0o1777


class Mps(Protocol):
    def access(self, uuid: str) -> Grant:
        """What a container needs in order to be a client of this card's daemon."""

    async def answers(self, uuid: str) -> bool: ...

    async def stop_idle_server(self, uuid: str) -> None:
        """Stop the server that earlier slices left idle, which frees its memory on the card."""


class PretendMps:
    def access(self, uuid: str) -> Grant:
        return Grant()

    async def answers(self, uuid: str) -> bool:
        return True

    async def stop_idle_server(self, uuid: str) -> None:
        pass


class Daemons:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def access(self, uuid: str) -> Grant:
        return Grant(
            (Variable("CUDA_MPS_PIPE_DIRECTORY", _PIPES_IN_CONTAINER),),
            (
                Mount(_PIPES_IN_CONTAINER, str(self._folder / uuid / "pipes")),
                Mount("/dev/shm", str(self._folder / "shm")),
            ),
        )

    async def answers(self, uuid: str) -> bool:
        return bool(await self._ask(uuid, "get_default_active_thread_percentage"))

    async def stop_idle_server(self, uuid: str) -> None:
        for server in filter(str.isdecimal, (await self._ask(uuid, "get_server_list")).split()):
            await self._ask(uuid, f"shutdown_server {server}")

    async def run(self, hardware: Hardware) -> None:
        """Keep a daemon running for every card, until cancelled."""
        kept: set[str] = set()
        async with anyio.create_task_group() as tasks:
            while True:
                with suppress(HardwareError):  # The device plugin reports the error.
                    for uuid in {card.uuid for card in await hardware.cards()} - kept:
                        kept.add(uuid)
                        tasks.start_soon(self._keep, uuid)
                await anyio.sleep(_PAUSE_SECONDS)

    async def _keep(self, uuid: str) -> None:
        while True:
            try:
                self._make_folders(uuid)
                await self._run_daemon(uuid)
            except OSError as error:
                log.error("cannot start an MPS daemon", card=uuid, error=str(error))
            await anyio.sleep(_PAUSE_SECONDS)

    def _make_folders(self, uuid: str) -> None:
        """Folders are never removed: a running container's mount would keep showing the old one."""
        (self._folder / uuid / "logs").mkdir(parents=True, exist_ok=True)
        for shared in (self._folder / uuid / "pipes", self._folder / "shm"):
            shared.mkdir(exist_ok=True)
            shared.chmod(_OPEN_TO_ALL_USERS)

    async def _run_daemon(self, uuid: str) -> None:
        # Without the last flag, one user's clients would wait until every other user's had ended.
        command = [_CONTROL, "-f", "-multiuser-server"]
        environment = self._environment(uuid) | {"CUDA_VISIBLE_DEVICES": uuid}
        daemon = await anyio.open_process(command, stdout=None, stderr=None, env=environment)
        log.info("started an MPS daemon", card=uuid, pid=daemon.pid)
        try:
            missed = 0
            while daemon.returncode is None and missed < _MOST_MISSED_PROBES:
                with anyio.move_on_after(_PAUSE_SECONDS):
                    await daemon.wait()
                missed = 0 if await self.answers(uuid) else missed + 1
            log.error("an MPS daemon has stopped answering", card=uuid, code=daemon.returncode)
        finally:
            with anyio.CancelScope(shield=True):
                await self._ask(uuid, "quit")
                with suppress(ProcessLookupError):
                    daemon.kill()
                await daemon.aclose()

    async def _ask(self, uuid: str, command: str) -> str:
        """The daemon's answer, which is empty if it gave none."""
        line, environment = f"{command}\n".encode(), self._environment(uuid)
        try:
            with anyio.move_on_after(_ANSWER_SECONDS):
                done = await anyio.run_process([_CONTROL], input=line, env=environment, check=False)
                if done.returncode == 0:
                    return done.stdout.decode(errors="replace").strip()
        except* (OSError, anyio.BrokenResourceError) as errors:
            # With no daemon to talk to, the program may exit before it has read its input.
            log.debug("cannot reach an MPS daemon", card=uuid, error=repr(errors.exceptions[0]))
        return ""

    def _environment(self, uuid: str) -> dict[str, str]:
        return os.environ | {
            "CUDA_MPS_PIPE_DIRECTORY": str(self._folder / uuid / "pipes"),
            "CUDA_MPS_LOG_DIRECTORY": str(self._folder / uuid / "logs"),
        }
