"""The error for input that a person must correct."""

_LONGEST_QUOTE = 80


class InputError(Exception):
    """A file, flag or object is wrong. The text is one line that names the cause."""


def quoted(value: object) -> str:
    """A user's value, short and escaped, for use inside a message."""
    text = str(value)
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")
