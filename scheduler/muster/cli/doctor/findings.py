"""The result of `muster doctor`, as JSON and as text."""

from enum import StrEnum

from msgspec import Struct

from muster.cli.terminal import print_labelled


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    UNKNOWN = "unknown"


_STYLES = {
    Status.OK: "green",
    Status.WARNING: "bold yellow",
    Status.FAILED: "bold red",
    Status.UNKNOWN: "dim",
}


class Finding(Struct, frozen=True):
    status: Status
    message: str
    objects: list[str] = []  # Every affected object. The message names only a few.


class Check(Struct, frozen=True):
    check: str
    status: Status
    message: str
    objects: list[str]


class Report(Struct, frozen=True):
    healthy: bool
    checks: list[Check]

    def print_tables(self) -> None:
        print_labelled(
            (f"{each.status:7}  {each.check}", each.message, _STYLES[each.status])
            for each in self.checks
        )
