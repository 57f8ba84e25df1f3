"""The error for input that a person must correct, and the parts of messages to people."""

_LONGEST_QUOTE = 80
_NAMES_SHOWN = 3


class InputError(Exception):
    """A file, flag or object is wrong. The text is one line that names the cause."""


def quoted(value: object) -> str:
    """A user's value, short and escaped, for use inside a message."""
    text = str(value)
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: list[str] | tuple[str, ...]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
