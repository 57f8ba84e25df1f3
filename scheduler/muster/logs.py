"""One JSON object per line on standard error, for Muster's own messages and its libraries'."""

import json
import logging
import os
import sys

import structlog
from structlog.typing import Processor

from muster.model.errors import InputError, quoted

_LEVELS = ("debug", "info", "warning", "error")
# Built once, since each cycle is logged.
_encode = json.JSONEncoder(default=str, separators=(",", ":")).encode


def configure_logging() -> None:
    level = os.environ.get("MUSTER_LOG_LEVEL", "").lower() or "info"
    if level not in _LEVELS:
        raise InputError(f"MUSTER_LOG_LEVEL is {quoted(level)}, not one of {', '.join(_LEVELS)}")
    common: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    render = structlog.processors.JSONRenderer(lambda event, **_: _encode(event))
    structlog.configure(
        processors=[*common, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(render, foreign_pre_chain=common))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
