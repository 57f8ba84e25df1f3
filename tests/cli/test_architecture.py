"""docs/architecture.md says what the code is."""

import re
from pathlib import Path

from muster.state.gangs.phases import TRANSITIONS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()


def diagram():
    arrows = [
        f"    {phase.__name__} --> {after.__name__}: {event}"
        for phase, moves in TRANSITIONS.items()
        for event, after in moves.items()
    ]
    return "\n".join(
        ["", "```mermaid", "stateDiagram-v2", "    [*] --> Pending", *arrows, "```", ""]
    )


def test_the_diagram_is_the_phase_table():
    assert PAGE.split("<!-- phases -->")[1] == diagram()


def test_every_module_that_the_page_names_exists():
    modules = [path.as_posix() for path in ROOT.glob("[ps]*/muster*/**/*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert len(named) > 20
    assert [name for name in named if not any(each.endswith(f"/{name}") for each in modules)] == []
