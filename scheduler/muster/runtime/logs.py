"""One JSON object per line on standard error, for Muster's own messages and its libraries'."""

import logging
import os
import sys

import msgspec
import structlog
from structlog.typing import Processor

from muster.model.errors import InputError, quoted

_LEVELS = ("debug", "info", "warning", "error")


def configure_logging() -> None:
    level = os.environ.get("MUSTER_LOG_LEVEL", "").lower() or "info"
    if level not in _LEVELS:
        raise InputError(f"MUSTER_LOG_LEVEL is {quoted(level)}, not one of {', '.join(_LEVELS)}")
    common: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    encode = msgspec.json.Encoder(enc_hook=str).encode
    structlog.configure(
        processors=[*common, structlog.processors.JSONRenderer(lambda line, **_: encode(line))],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.BytesLoggerFactory(sys.stderr.buffer),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            structlog.processors.JSONRenderer(), foreign_pre_chain=common
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
