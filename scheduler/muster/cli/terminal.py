"""Makes other people's text safe to print.

Names and messages come from whoever can create a pod, and are read by whoever runs the cluster.
"""

from rich.text import Text


def plain(text: str) -> Text:
    """The text on one line, with no markup applied and every control character spelled out."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text))
