"""Every Muster name and path that docs/upstream.md cites exists."""

import builtins
import importlib
import inspect
import pkgutil
import re
from collections import defaultdict
from functools import cache
from importlib.metadata import entry_points
from itertools import chain

import pytest

import muster
import muster_plugins
from tests.support.command import ROOT

PAGE = (ROOT / "docs" / "upstream.md").read_text()
GROUPS = ("muster.plugins", "muster.actions")
# Names in Muster's column that are not Python's: a Helm value, and a section of the config.
NOT_CODE = {"schedulerNames", "coordinator"}


@cache
def definitions():
    """Modules by their path under `muster`, and what they define by its bare name."""
    found = defaultdict(list, muster=[muster])
    walks = (pkgutil.walk_packages(p.__path__, f"{p.__name__}.") for p in (muster, muster_plugins))
    for info in chain(*walks):
        if not info.name.endswith("__main__"):
            module = importlib.import_module(info.name)
            if info.name.count(".") == 1:
                found[info.name.removeprefix("muster.")].append(module)
            defined = r"^(?:class |def |async def )?(\w+)(?:[:(]| =)"
            for name in set(re.findall(defined, inspect.getsource(module), re.MULTILINE)):
                if hasattr(module, name):
                    found[name].append(getattr(module, name))
    return dict(found)


def members(owner, name):
    """The attribute as a list of one, or else no entry. Instance attributes count."""
    if hasattr(owner, name):
        return [getattr(owner, name)]
    code = getattr(owner.__init__, "__code__", None) if inspect.isclass(owner) else None
    return [None] if code and name in code.co_names else []


def has_members(value):
    return inspect.isclass(value) or inspect.ismodule(value)


def missing_names(cells):
    """A bare name may also be a member of a class or module that was cited earlier in the table."""
    known = {*GROUPS, *NOT_CODE, *dir(builtins)}
    known.update(each.name for group in GROUPS for each in entry_points(group=group))
    missing, cited = [], set()
    for name in re.findall(r"`([^`]+)`", " ".join(cells)):
        if re.fullmatch(r"[\w/.-]+(/|\.py)", name):
            roots = ROOT, ROOT / "scheduler" / "muster"
            missing += [] if any((root / name).exists() for root in roots) else [name]
        elif name not in known and re.fullmatch(r"\w+(\.\w+)*", name):
            first, *rest = name.split(".")
            found = [*definitions().get(first, ())]
            found += [each for owner in cited for each in members(owner, first)]
            for part in rest:
                cited.update(filter(has_members, found))
                found = [each for owner in found for each in members(owner, part)]
            cited.update(filter(inspect.isclass, found))
            missing += [] if found else [name]
    return missing


def sections():
    for section in PAGE.split("\n## ")[1:]:
        rows = [line.split(" | ") for line in section.splitlines() if line.startswith("| ")]
        prose = "\n".join(line for line in section.splitlines() if not line.startswith("|"))
        qualified = re.findall(r"`[a-z]+[./][\w./]+`", prose)
        yield pytest.param([*qualified, *(row[1] for row in rows)], id=section.partition(":")[0])


@pytest.mark.parametrize("cells", list(sections()))
def test_every_name_in_musters_column_exists(cells):
    assert len(cells) > 5
    assert missing_names(cells) == []


@pytest.mark.parametrize(
    "name", ["model.gone.GPU", "model.gpus.Gone", "GPU.charge", "Gone", "gone", "model/gone.py"]
)
def test_a_name_that_has_gone_is_noticed(name):
    assert missing_names([f"`GPU.index`, `{name}`"]) == [name]
