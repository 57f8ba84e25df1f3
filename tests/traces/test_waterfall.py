import io
import re

import pytest
from rich.console import Console

from muster.cli.terminal import plain
from muster.cli.waterfall import waterfall
from muster.runtime.traces.record import Bind
from tests.traces.cycles import MS, START, bind, cycle


def draw(*cycles, encoding="utf-8", **options):
    screen = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    Console(file=screen, width=80, **{"force_terminal": False} | options).print(waterfall(cycles))
    screen.seek(0)
    return "".join(f"{line.rstrip()}\n" for line in screen)


def test_a_long_queue_wait_leaves_the_other_bars_their_room():
    assert draw(cycle(trace_id="ab" * 16, waited_ms=5_400_000)).splitlines() == [
        "ml/train  bound  2 pods  1.5 h",
        "trace abababababababababababababababab  2023-11-14 22:13:20 UTC",
        "  queue wait           1.5 h (not to scale)",
        "  place              2.00 ms ██████████",
        "  commit             1.00 ms           █████",
        "  bind               7.00 ms                ████████████████████████████████████",
        "    train-0 on gpu-0 7.00 ms                ████████████████████████████████████",
        "    train-1 on gpu-1 7.00 ms                ████████████████████████████████████",
        "  plugins: packing 1.00 ms",
    ]


def test_a_huge_gang_fits_on_a_screen_and_shows_its_failure():
    binds = (*map(bind, range(999)), bind(999, took_ms=0, error="pod is gone"))
    screen = draw(cycle(members=1000, binds=binds))
    assert len(screen.splitlines()) < 24
    assert re.search(r"train-999 on gpu-999 +0.00 ms +█\n", screen)
    assert "and 992 more, of which none failed" in screen
    assert "train-999 failed to bind: pod is gone" in screen


def test_long_names_keep_their_ends():
    long = Bind("x" * 200 + "-worker-17", "y" * 200 + "-pool-42", START, START + MS)
    assert re.search(r"-worker-17 on \S+-pool-42 +1.00 ms █", draw(cycle(binds=(long,))))


def test_a_waiting_gang_says_why():
    waiting = cycle(outcome="waiting", reason="Unschedulable", message="0/4 nodes", stages=())
    assert "Unschedulable: 0/4 nodes\n" in draw(waiting)


def test_users_text_stays_text():
    text = "[red]\x1b[2J"
    failed = Bind(text, text, START, START + MS, error=text)
    screen = draw(cycle(text, message=text, binds=(failed,), plugin_seconds={text: 1.0}))
    assert "\x1b" not in screen
    assert screen.count(r"[red]\x1b[2J") == 7


@pytest.mark.parametrize(
    ("text", "shown"),
    [("Gödel :smile:", "Gödel :smile:"), ("a\nb\r", r"a\nb\r"), ("\x9b\u202e", r"\x9b\u202e")],
)
def test_plain_spells_out_what_a_terminal_would_act_on(text, shown):
    assert plain(text).plain == shown


def test_no_color_is_honoured(monkeypatch):
    colour = re.compile(r"\x1b\[(\d+;)*3\dm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert colour.search(draw(cycle(), force_terminal=True, color_system="standard"))
    monkeypatch.setenv("NO_COLOR", "1")
    assert not colour.search(draw(cycle(), force_terminal=True, color_system="standard"))


def test_an_ascii_terminal_gets_ascii_bars():
    assert "2.00 ms ##########\n" in draw(cycle(), encoding="ascii")
