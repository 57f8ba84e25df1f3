"""What `muster usage` makes of its flags, and of names."""

import csv
import io

import pytest

from muster.cli.usage.report import parse_since, report_of
from muster.cli.usage.spreadsheet import Spreadsheet, as_text
from muster.model.errors import InputError
from muster.model.usage import DAY, HOUR, Bucket, Usage, UsageHistory, UsageKey

NOW = 1_900_000_000  # 2030-03-17T17:46:40Z


@pytest.mark.parametrize(
    ("text", "ago"),
    [
        ("30d", 30 * DAY),
        ("1.5d", 36 * HOUR),
        ("1d12h", 36 * HOUR),
        ("90m", 5400),
        ("2030-03-17", 64_000),
        ("2030-03-17T18:46:00+01:00", 40),
    ],
)
def test_since_is_a_time_ago_or_a_date(text, ago):
    assert parse_since(text, NOW) == NOW - ago


@pytest.mark.parametrize(
    "text", ["", "30", "d", "-1d", "-1h", "1d-1h", "1w", "nand", "2030-13-01", "9" * 400 + "d"]
)
def test_any_other_since_is_refused_with_examples(text):
    with pytest.raises(InputError, match=r"--since .* is neither a duration such as 30d"):
        parse_since(text, NOW)


@pytest.mark.parametrize("text", ["0d", "2031-01-01"])
def test_since_must_be_in_the_past(text):
    with pytest.raises(InputError, match="is not in the past"):
        parse_since(text, NOW)


def test_what_a_spreadsheet_would_convert_is_marked_as_text_and_nothing_else_is():
    converted = "=1+1 +a -a @a (5) $5 .5 1e5 1E-5 007 4090 1.10 true FALSE 2024-01 1-2-3 mar-1"
    converted += " sept2 1-may 5pm 0x1f 2024-01-01t10"
    for name in (*converted.split(), " =a"):
        assert as_text(name) == f"'{name}"
    ordinary = "research team-1 T4 A100 p100 e5 may marketing-2 3d-vision 2024-interns true-north"
    for name in (*ordinary.split(), "(other)", "NVIDIA-H100-80GB-HBM3"):
        assert as_text(name) == name


def test_a_csv_library_reads_the_file(capsys):
    rows = {UsageKey("007", "ns", 'a,"b"\n=c'): Usage(5400, 1800, 0, 0, {0: 2})}
    history = UsageHistory(NOW, NOW + HOUR, [Bucket(NOW, NOW + HOUR, rows)])
    Spreadsheet(report_of([history], "queue", None)).print_tables()
    [row] = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["queue"], row["model"], row["starts"]) == ("'007", 'a,"b"\\n=c', "2")
    assert (row["used_gpu_hours"], row["borrowed_gpu_hours"]) == ("1.5", "0.5")
    assert (row["start"], row["end"]) == ("2030-03-17T17:46:40Z", "2030-03-17T18:46:40Z")
