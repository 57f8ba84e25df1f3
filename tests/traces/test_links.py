from types import SimpleNamespace

import pytest

from muster.runtime.traces.links import MOST_LINKS, links_of
from muster.runtime.traces.record import Link

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def links(*values):
    return links_of(SimpleNamespace(annotations={"traceparent": each}) for each in values)


@pytest.mark.parametrize(
    ("value", "sampled"),
    [
        (f"00-{TRACE}-{SPAN}-01", True),
        (f"00-{TRACE}-{SPAN}-00", False),
        (f"01-{TRACE}-{SPAN}-01-later", True),
    ],
)
def test_a_good_value_names_its_span_once(value, sampled):
    assert links(value, value, f" {value}") == (Link(TRACE, SPAN, sampled),)


@pytest.mark.parametrize(
    "value",
    [
        "",
        TRACE,
        f"ff-{TRACE}-{SPAN}-01",
        f"00-{'0' * 32}-{SPAN}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"00-{TRACE.upper()}-{SPAN}-01",
        f"00-{TRACE}-{SPAN}-01-more",
        f"01-{TRACE}-{SPAN}-01-{'x' * 300}",
    ],
)
def test_a_malformed_value_is_ignored_and_costs_the_others_nothing(value):
    assert links(value, f"00-{'1' * 32}-{SPAN}-01") == (Link("1" * 32, SPAN, True),)


def test_a_huge_gang_has_few_links():
    found = links(*(f"00-{TRACE}-{n:016x}-01" for n in range(1, 2001)))
    assert [int(link.span_id, 16) for link in found] == list(range(1, MOST_LINKS + 1))
