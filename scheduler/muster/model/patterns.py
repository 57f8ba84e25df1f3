"""Regular expressions from API objects. RE2 reads them as Go does, and never backtracks."""

from collections.abc import Sequence
from typing import Any

from muster.model import limits
from muster.model.errors import InputError, quoted

_PER_AUTOMATON = 100
_AUTOMATON_BYTES = 32 * 2**20


def check_pattern(pattern: str) -> str:
    import re2

    limits.PATTERN_LENGTH.check(len(pattern))
    try:
        compiled = re2.compile(pattern.encode(errors="replace"), _options())
    except re2.error as error:
        raise InputError(f"{quoted(pattern)} is not a regular expression") from error
    limits.PATTERN_SIZE.check(compiled.programsize)
    return pattern


class Patterns:
    """Checked patterns, which are searched for many at a time."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._automata = {
            first: _automaton(patterns[first : first + _PER_AUTOMATON])
            for first in range(0, len(patterns), _PER_AUTOMATON)
        }

    def found_in(self, text: str) -> list[int]:
        """The positions of the patterns that match any part of the text."""
        automata = self._automata.items()
        return [first + at for first, each in automata for at in each.Match(text) or ()]


def _automaton(patterns: Sequence[str]) -> Any:
    import re2

    automaton = re2.Set.SearchSet(_options())
    for pattern in patterns:
        automaton.Add(pattern.encode(errors="replace"))
    automaton.Compile()
    return automaton


def _options() -> Any:
    import re2

    options = re2.Options()
    options.encoding = options.Encoding.LATIN1  # Names are ASCII, and UTF-8 takes larger programs.
    options.max_mem = _AUTOMATON_BYTES
    options.log_errors = False
    return options
