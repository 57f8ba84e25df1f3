"""A temporary folder and the processes that work in it, none of which outlives its owner."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from muster.sandbox import watchdog

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Program:
    """A running process, and the file that takes its stdout and stderr."""

    name: str
    process: subprocess.Popen[bytes]
    log_path: Path

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    @property
    def last_line(self) -> str:
        return self.log.strip().rpartition("\n")[2]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Workspace:
    """A workspace's processes form their own process group, so Ctrl-C reaches only the owner."""

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="muster-"))
        self._programs: list[Program] = []
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, self.directory],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        # The data is about to be deleted, so a graceful stop would only cost time.
        os.killpg(self._watchdog.pid, signal.SIGKILL)
        for program in self._programs:
            program.process.wait()
        self._watchdog.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None
    ) -> Program:
        """Start a process. `env` replaces our environment."""
        log_path = self.directory / f"{len(self._programs)}-{name}.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._watchdog.pid,
            )
        self._programs.append(Program(name, process, log_path))
        return self._programs[-1]


def free_ports(count: int) -> list[int]:
    """Distinct loopback ports that nothing listens on at the moment."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
