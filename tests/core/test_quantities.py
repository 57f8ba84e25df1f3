import pytest

from muster.model.durations import parse_duration
from muster.model.errors import InputError
from muster.model.resources import LARGEST_AMOUNT, format_amount, from_milli, parse_milli


@pytest.mark.parametrize(
    ("resource", "text", "amount"),
    [
        ("cpu", "2", 2000),
        ("cpu", "500m", 500),
        ("cpu", ".5", 500),
        ("cpu", "1.", 1000),
        ("cpu", "+1.5", 1500),
        ("cpu", "1n", 1),
        ("memory", "1.5Gi", 1536 * 2**20),
        ("memory", "100m", 1),
        ("memory", "1k", 1000),
        ("memory", "1E", 10**18),
        ("memory", "1E3", 1000),
        ("memory", "12e-1", 2),
        ("memory", "9007199254740993", 9007199254740993),
        ("memory", "8Ei", LARGEST_AMOUNT),
    ],
)
def test_quantities_are_exact_and_round_up(resource, text, amount):
    assert from_milli({resource: parse_milli(text)}) == {resource: amount}


@pytest.mark.parametrize("text", ["", "1K", "1KB", "1 Gi", "-1", "Gi", "1e", "1e3Gi", "٣", "nan"])
def test_bad_quantities_are_named(text):
    with pytest.raises(InputError, match="is not a quantity"):
        parse_milli(text)


@pytest.mark.parametrize(
    ("resource", "amount", "text"),
    [
        ("cpu", 1500, "1500m"),
        ("cpu", 2000, "2"),
        ("memory", 3 * 2**29, "1.5Gi"),
        ("a/b", 2048, "2048"),
    ],
)
def test_amounts_read_as_in_a_manifest(resource, amount, text):
    assert format_amount(resource, amount) == text


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0", 0), ("90s", 90), ("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("-20s", -20)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "1d", "s", "1h 30m", "9" * 400 + "h"])
def test_bad_durations_are_named(text):
    with pytest.raises(InputError, match="is not a duration"):
        parse_duration(text)
