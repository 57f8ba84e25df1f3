"""Durations in Go's syntax, which every gang dialect uses, and exponential back-off."""

import re

from muster.model.errors import InputError, quoted

_UNIT_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "m": 60.0,
    "h": 3600.0,
}
_TERM = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[+-]?(?:0|(?:{_TERM.pattern})+)")
_LONGEST_SECONDS = 2**63 / 1e9


def parse_duration(text: str) -> float:
    """Seconds in a duration such as `90s` or `1h30m`."""
    if _DURATION.fullmatch(text):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(text))
        if seconds <= _LONGEST_SECONDS:
            return -seconds if text.startswith("-") else seconds
    raise InputError(f"{quoted(text)} is not a duration such as 90s or 1h30m")


def doubled(first_seconds: float, times: int, longest_seconds: float) -> float:
    """A pause that has doubled this many times, up to a limit."""
    return min(first_seconds * 2.0 ** min(times, 16), longest_seconds)
