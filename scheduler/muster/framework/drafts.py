"""A plugin's own state on a draft."""

from collections.abc import Callable
from typing import Generic, TypeVar

from muster.framework.snapshot import Snapshot
from muster.model.pods import Pod

T = TypeVar("T")


class DraftState(Generic[T]):
    """A value that follows the pods placed on a draft, and rolls back with the draft.

    `place(value, pod, row)` returns the value after one more pod, and must not change the old one.
    Values along the latest draft's history are kept, so one more pod costs one call.
    """

    def __init__(self, initial: T, place: Callable[[T, Pod, int], T]) -> None:
        self._place = place
        self._placed: list[tuple[Pod, int]] = []
        self._values = [initial]  # Before the first of `_placed`, and after each.

    def of(self, draft: Snapshot) -> T:
        # Drafts share the very entries of `placed` that they have from a common ancestor.
        shared = min(len(self._placed), len(draft.placed))
        while shared and self._placed[shared - 1] is not draft.placed[shared - 1]:
            shared -= 1
        del self._placed[shared:], self._values[shared + 1 :]
        for entry in draft.placed[shared:]:
            self._values.append(self._place(self._values[-1], *entry))
            self._placed.append(entry)
        return self._values[-1]
