"""Passes on what an MPS daemon prints, less the five lines that each of the agent's probes adds."""

import os
import re

import anyio
import structlog

log = structlog.get_logger()

PROBE = "get_default_active_thread_percentage"

_OF_A_PROBE = re.compile(
    rf"\[[^]]* Control +\d+\] (Accepting connection\.\.\.|NEW UI|Cmd:{PROBE}|\d+\.\d+|UI closed)"
)
_LONGEST_LINE = 65536


async def relay(pipe: int, uuid: str) -> None:
    """Log the lines that arrive on a pipe, until it is closed or this is cancelled."""
    unfinished = b""
    while True:
        await anyio.wait_readable(pipe)
        if not (data := os.read(pipe, _LONGEST_LINE)):
            return
        *lines, unfinished = (unfinished[:_LONGEST_LINE] + data).split(b"\n")
        for line in (each.decode(errors="replace").strip() for each in lines):
            if line and not _OF_A_PROBE.fullmatch(line):
                log.info("MPS says", card=uuid, line=line)
