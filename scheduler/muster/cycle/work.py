"""Long work in a cycle: how it yields to the event loop."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

# Work that yields now and then, so that its driver can let other tasks run, and returns a T.
Resumable: TypeAlias = Generator[None, None, T]
