"""Whether this process leads. Only `State` changes it."""

from dataclasses import dataclass


@dataclass(slots=True)
class Leadership:
    epoch: int | None = None  # None on a standby.
    leading: bool = False  # A field and no property, since every pod's event reads it.

    def change(self, epoch: int | None) -> None:
        self.epoch, self.leading = epoch, epoch is not None
