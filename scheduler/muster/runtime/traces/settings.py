"""Reads the standard OTEL_* variables: whether to export, how, and which share of the cycles.

As OpenTelemetry's specification asks, a value that Muster cannot use is logged and then ignored.
The exporters read the same variables themselves, so such a one is removed from the environment.
"""

import math
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import structlog

from muster.model.errors import quoted

log = structlog.get_logger()

_FIXED_RATIOS = {
    "always_on": 1.0,
    "always_off": 0.0,
    "parentbased_always_on": 1.0,
    "parentbased_always_off": 0.0,
}
_RATIO_SAMPLERS = ("traceidratio", "parentbased_traceidratio")
_PAIR = re.compile(r"\s*[^\s=]+\s*=.*")
_PAIRS = "key=value pairs, separated by commas"


class ExportSettings(msgspec.Struct, frozen=True):
    grpc: bool
    gzip: bool
    sample_ratio: float | None  # None when no sampler is named, and the rate limit applies


def read_settings() -> ExportSettings | None:
    """What the environment asks for, or None when no trace may leave the process."""
    if _choice("OTEL_SDK_DISABLED", ("true", "false")) == "true":
        return None
    if "none" in (exporters := _exporters()):
        return None
    grpc = _choice(_otlp("PROTOCOL"), ("http/protobuf", "grpc")) == "grpc"
    example = f"a URL such as http://collector:{4317 if grpc else 4318}"
    if not (_read(_otlp("ENDPOINT"), _is_grpc_target if grpc else _is_url, example) or exporters):
        return None

    gzip = _choice(_otlp("COMPRESSION"), ("gzip", "none")) == "gzip"
    _read(_otlp("TIMEOUT"), lambda text: 0 < float(text) < math.inf, "a number above 0")
    for option in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        _read(_otlp(option), lambda text: Path(text).is_file(), "the path of a file")
    _read(_otlp("HEADERS"), _is_pairs, _PAIRS)
    _read("OTEL_RESOURCE_ATTRIBUTES", _is_pairs, _PAIRS)
    return ExportSettings(grpc=grpc, gzip=gzip, sample_ratio=_sample_ratio())


def _exporters() -> set[str]:
    """The variable is a list, of which only the unknown entries are ignored."""
    variable = "OTEL_TRACES_EXPORTER"
    names = {each.strip().lower() for each in os.environ.get(variable, "").split(",")} - {""}
    for name in sorted(names - {"otlp", "none"}):
        _warn(variable, name, "one of otlp, none")
    return names & {"otlp", "none"}


def _sample_ratio() -> float | None:
    sampler = _choice("OTEL_TRACES_SAMPLER", (*_FIXED_RATIOS, *_RATIO_SAMPLERS))
    if sampler not in _RATIO_SAMPLERS:
        return _FIXED_RATIOS.get(sampler)
    ratio = _read("OTEL_TRACES_SAMPLER_ARG", lambda t: 0 <= float(t) <= 1, "a number from 0 to 1")
    return float(ratio or 1)


def _otlp(option: str) -> str:
    """The variables of an option. The one for traces wins over the general one."""
    return f"OTEL_EXPORTER_OTLP_TRACES_{option} OTEL_EXPORTER_OTLP_{option}"


def _choice(variables: str, choices: Collection[str]) -> str:
    expected = f"one of {', '.join(choices)}"
    return _read(variables, lambda text: text.strip().lower() in choices, expected).strip().lower()


def _read(variables: str, is_valid: Callable[[str], bool], expected: str) -> str:
    """The first valid value among the variables, which are between spaces. Empty if none is."""
    for variable in filter(os.environ.get, variables.split()):
        with suppress(ValueError, OSError):
            if is_valid(os.environ[variable]):
                return os.environ[variable]
        _warn(variable, os.environ.pop(variable), expected)
    return ""


def _warn(variable: str, text: str, expected: str) -> None:
    shown = {} if variable.endswith("HEADERS") else {"value": quoted(text)}  # They hold secrets.
    log.warning("ignoring a setting", variable=variable, **shown, expected=expected)


def _is_pairs(text: str) -> bool:
    return all(_PAIR.fullmatch(entry) for entry in text.split(",") if entry.strip())


def _is_url(text: str) -> bool:
    url = urlsplit(text)
    return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0


def _is_grpc_target(text: str) -> bool:
    return _is_url(text if "://" in text else f"https://{text}")
