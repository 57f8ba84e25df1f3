"""A usage report as CSV, in which a spreadsheet takes no name for a formula, number or date."""

import csv
import re
import sys

from msgspec import Struct, structs

from muster.cli.terminal import plain
from muster.cli.usage.report import Row, UsageReport

_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_NO_LETTER = r"[\W\d_]"
_NOT_TEXT = re.compile(
    r"(?![^\W_]|\([a-z]+\)$).+"  # A formula, a sign, a currency, or a space before one of those.
    r"|true|false"
    rf"|(?:{_MONTH}){_NO_LETTER}+"
    rf"|\d(?:{_NO_LETTER}|{_MONTH}|[ap]m?|[etz])*"  # 007, 1e5, 2024-01, 1-may, 5pm.
    r"|0x[0-9a-f]+",
    re.IGNORECASE,
)


class Spreadsheet(Struct, frozen=True):
    report: UsageReport

    def print_tables(self) -> None:
        report, writer = self.report, csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow((report.by, *Row.__struct_fields__[1:], "start", "end"))
        for name, model, *figures in map(structs.astuple, report.rows):
            writer.writerow((as_text(name), as_text(model), *figures, report.start, report.end))


def as_text(name: str) -> str:
    """With a leading apostrophe where the name would be read as something else."""
    name = plain(name).plain
    return f"'{name}" if _NOT_TEXT.fullmatch(name) else name
