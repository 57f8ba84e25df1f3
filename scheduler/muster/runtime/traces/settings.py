"""Reads the standard OTEL_* variables: whether to export, how, and which share of the cycles.

The exporters read the same variables themselves, but answer most mistakes with a log line and a
default. Checking here first turns a mistake into one clear error at start-up.
"""

import math
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from muster.model.errors import InputError, quoted

_FIXED_RATIOS = {
    "always_on": 1.0,
    "always_off": 0.0,
    "parentbased_always_on": 1.0,
    "parentbased_always_off": 0.0,
}
_RATIO_SAMPLERS = ("traceidratio", "parentbased_traceidratio")
_PAIR = re.compile(r"\s*[^\s=]+\s*=.*")


class ExportSettings(msgspec.Struct, frozen=True):
    grpc: bool
    gzip: bool
    sample_ratio: float | None  # None when no sampler is named, and the rate limit applies


def read_settings() -> ExportSettings | None:
    """What the environment asks for, or None when no trace may leave the process."""
    if _choice("OTEL_SDK_DISABLED", ("true", "false")) == "true":
        return None
    exporter = _choice("OTEL_TRACES_EXPORTER", ("otlp", "none"))
    endpoint = _otlp_variable("ENDPOINT")
    if exporter == "none" or not (exporter or os.environ.get(endpoint)):
        return None

    grpc = _choice(_otlp_variable("PROTOCOL"), ("http/protobuf", "grpc")) == "grpc"
    if grpc:
        _check(endpoint, _is_grpc_target, "a URL such as http://collector:4317")
    else:
        _check(endpoint, _is_url, "a URL such as http://collector:4318")
    gzip = _choice(_otlp_variable("COMPRESSION"), ("gzip", "none")) == "gzip"
    _check(_otlp_variable("TIMEOUT"), lambda text: 0 < float(text) < math.inf, "a number above 0")
    for option in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        _check(_otlp_variable(option), lambda text: Path(text).is_file(), "the path of a file")
    _check_pairs(_otlp_variable("HEADERS"))
    _check_pairs("OTEL_RESOURCE_ATTRIBUTES")
    return ExportSettings(grpc=grpc, gzip=gzip, sample_ratio=_sample_ratio())


def _sample_ratio() -> float | None:
    sampler = _choice("OTEL_TRACES_SAMPLER", (*_FIXED_RATIOS, *_RATIO_SAMPLERS))
    if sampler not in _RATIO_SAMPLERS:
        return _FIXED_RATIOS.get(sampler)
    _check("OTEL_TRACES_SAMPLER_ARG", lambda text: 0 <= float(text) <= 1, "a number from 0 to 1")
    return float(os.environ.get("OTEL_TRACES_SAMPLER_ARG") or 1)


def _otlp_variable(option: str) -> str:
    """The variable that decides an option: the one for traces wins over the general one."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{option}"
    return specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{option}"


def _choice(variable: str, choices: Collection[str]) -> str:
    """The variable's value in lower case; empty if it is not set."""
    _check(variable, lambda text: text.strip().lower() in choices, f"one of {', '.join(choices)}")
    return os.environ.get(variable, "").strip().lower()


def _check(variable: str, is_valid: Callable[[str], bool], expected: str) -> None:
    text = os.environ.get(variable)
    try:
        valid = not text or is_valid(text)
    except (ValueError, OSError):
        valid = False
    if not valid:
        raise InputError(f"{variable} is {quoted(text)}, but must be {expected}")


def _check_pairs(variable: str) -> None:
    # The value is not quoted back, because headers carry credentials.
    entries = os.environ.get(variable, "").split(",")
    if not all(_PAIR.fullmatch(entry) for entry in entries if entry.strip()):
        raise InputError(f"{variable} must be key=value pairs, separated by commas")


def _is_url(text: str) -> bool:
    url = urlsplit(text)
    return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0


def _is_grpc_target(text: str) -> bool:
    return _is_url(text if "://" in text else f"https://{text}")
