"""Whether this process leads. Only `State` changes it."""

from dataclasses import dataclass


@dataclass(slots=True)
class Leadership:
    epoch: int | None = None  # None on a standby.

    @property
    def leading(self) -> bool:
        return self.epoch is not None
