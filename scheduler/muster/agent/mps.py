"""NVIDIA's Multi-Process Service: one daemon for each card, and the way to it from a container.

The daemons and the device plugin run in separate process trees, and share only a folder.
No card is put in exclusive mode, so a pod that has a card whole uses it directly, without MPS.
"""

import os
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Protocol

import anyio
import structlog

from muster.agent import mps_log
from muster.agent.hardware import Hardware, HardwareError, NoDriverError
from muster.agent.protocol import Grant, Mount, Variable
from muster.agent.shared_folders import share
from muster.kube.wire.inventory import Card

log = structlog.get_logger()

# The chart mounts this folder at the same path, and its `shm` as the daemons' /dev/shm.
HOST_FOLDER = Path("/run/muster")
SHM = "shm"

_CONTROL = "nvidia-cuda-mps-control"
_PIPES_IN_CONTAINER = "/run/muster-mps"
_ANSWER_SECONDS = 5
_PAUSE_SECONDS = 2
# Starting a server keeps a daemon busy for a while, and replacing one is hard on its clients.
_MOST_MISSED_PROBES = 10


class Mps(Protocol):
    def access(self, uuid: str) -> Grant:
        """What a container needs in order to be a client of this card's daemon."""

    async def answers(self, uuid: str) -> bool: ...

    def is_multi_user(self, uuid: str) -> bool:
        """Whether the daemon that answers serves several user ids at once."""

    async def stop_idle_server(self, uuid: str) -> None:
        """Stop the server that earlier slices left idle, which frees its memory on the card."""


class PretendMps:
    def access(self, uuid: str) -> Grant:
        return Grant()

    async def answers(self, uuid: str) -> bool:
        return True

    def is_multi_user(self, uuid: str) -> bool:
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
                Mount("/dev/shm", str(self._folder / SHM)),
            ),
        )

    async def answers(self, uuid: str) -> bool:
        return bool(await self._ask(uuid, mps_log.PROBE))

    def is_multi_user(self, uuid: str) -> bool:
        return not self._single_user_mark(uuid).exists()

    async def stop_idle_server(self, uuid: str) -> None:
        for server in filter(str.isdecimal, (await self._ask(uuid, "get_server_list")).split()):
            await self._ask(uuid, f"shutdown_server {server}")

    async def run(self, hardware: Hardware) -> None:
        """Keep a daemon running for every card, until cancelled."""
        kept: set[str] = set()
        problem = ""
        async with anyio.create_task_group() as tasks:
            while True:
                try:
                    cards, problem = await hardware.cards(), ""
                except NoDriverError:
                    raise
                except HardwareError as error:
                    if str(error) != problem:
                        log.error("cannot list the cards", why=str(error))
                    cards, problem = (), str(error)
                for card in cards:
                    if card.uuid not in kept:
                        kept.add(card.uuid)
                        tasks.start_soon(self._keep, card)
                await anyio.sleep(_PAUSE_SECONDS)

    async def _keep(self, card: Card) -> None:
        # One pipe for all of a card's daemons, since a server can outlive the one that started it.
        reading, output = os.pipe()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(mps_log.relay, reading, card.uuid)
                while True:
                    try:
                        await self._run_best_daemon(card, output)
                    except OSError as error:
                        log.error("cannot start an MPS daemon", card=card.uuid, error=str(error))
                    await anyio.sleep(_PAUSE_SECONDS)
        finally:
            os.close(reading)
            os.close(output)

    async def _run_best_daemon(self, card: Card, output: int) -> None:
        """No driver says whether it has the multi-user flag. One that lacks it exits at once."""
        # Folders are never removed: a running container's mount would keep showing the old one.
        (self._folder / card.uuid / "logs").mkdir(parents=True, exist_ok=True)
        share(self._folder / card.uuid / "pipes")
        share(self._folder / SHM)
        mark = self._single_user_mark(card.uuid)
        if card.multi_user:
            mark.unlink(missing_ok=True)
            if await self._run_daemon(card.uuid, output, "-multiuser-server"):
                return
        mark.touch()
        log.warning("MPS will serve one user id at a time", card=card.uuid)
        if not await self._run_daemon(card.uuid, output):
            log.error("an MPS daemon has exited at once", card=card.uuid)

    async def _run_daemon(self, uuid: str, output: int, *flags: str) -> bool:
        """Returns when the daemon has ended or hangs: False if it exited before any answer."""
        command = [_CONTROL, "-f", *flags]
        environment = self._environment(uuid) | {"CUDA_VISIBLE_DEVICES": uuid}
        daemon = await anyio.open_process(
            command, stdin=DEVNULL, stdout=output, stderr=output, env=environment
        )
        log.info("started an MPS daemon", card=uuid, pid=daemon.pid, flags=flags)
        try:
            answered, missed = False, 0
            while missed < _MOST_MISSED_PROBES:
                with anyio.move_on_after(_PAUSE_SECONDS):
                    await daemon.wait()
                if daemon.returncode is not None:
                    break
                missed = 0 if await self.answers(uuid) else missed + 1
                answered = answered or not missed
            # A negative code is a signal, which says nothing about the flags.
            if not answered and daemon.returncode is not None and daemon.returncode >= 0:
                return False
            log.error("an MPS daemon has stopped answering", card=uuid, code=daemon.returncode)
            return True
        finally:
            with anyio.CancelScope(shield=True):
                await self._ask(uuid, "quit")
                with suppress(ProcessLookupError):
                    daemon.kill()
                await daemon.aclose()

    def _single_user_mark(self, uuid: str) -> Path:
        """Set before a daemon starts, and outside the folder that containers can write."""
        return self._folder / uuid / "single-user"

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
