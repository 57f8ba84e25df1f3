"""Regular expressions from API objects. RE2 reads them as Go does, and never backtracks."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from muster.model import limits
from muster.model.errors import InputError, quoted

_PER_AUTOMATON = 100
_MOST_KNOWN_NAMES = 32_768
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


@lru_cache(maxsize=2)
def searcher(patterns: tuple[str, ...]) -> Callable[[str], list[int]]:
    """A function from a name to the positions of the checked patterns that match any part of it."""
    automata = {
        first: _automaton(patterns[first : first + _PER_AUTOMATON])
        for first in range(0, len(patterns), _PER_AUTOMATON)
    }

    @lru_cache(maxsize=_MOST_KNOWN_NAMES)
    def search(name: str) -> list[int]:
        return [first + at for first, each in automata.items() for at in each.Match(name) or ()]

    return search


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
