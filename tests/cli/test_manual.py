"""The manual's links resolve, and its `muster simulate` examples print what it shows."""

import re
import shlex
from urllib.parse import unquote

import pytest

from tests.support.command import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
# A command, and its output up to the next command or the end of the block.
EXAMPLE = re.compile(r"^\$ muster (simulate .*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)
EXAMPLES = [
    pytest.param(command, output, id=f"{page.name}: {command}")
    for page in PAGES
    for command, output in EXAMPLE.findall(page.read_text().replace("\\\n", ""))
    if "--from-cluster" not in command
]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def resolves(page, link):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


@pytest.mark.parametrize(("command", "output"), EXAMPLES)
def test_a_simulate_example_prints_what_the_manual_shows(muster, monkeypatch, command, output):
    monkeypatch.chdir(ROOT)
    result = muster(*shlex.split(command, comments=True))
    assert (result.returncode, result.stdout) == (0, output), result.stderr
