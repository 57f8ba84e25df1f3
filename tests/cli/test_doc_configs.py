"""Every scheduler config in the manual runs, and changes only what it is about."""

import json
import re
import textwrap
from collections import Counter

import pytest
import yaml

from muster.framework.config import Config
from tests.support.command import EXAMPLES, ROOT, install, on_the_path
from tests.support.manifests import nodes, pod, queue

KEYS = {"actions", "tiers", "plugins", "configurations", "coordinator", "maintenance"}
# A fenced block of YAML, or a here-document in a shell block.
BLOCKS = (
    re.compile(r"^ *```ya?ml\n(?P<text>.*?)^ *```", re.MULTILINE | re.DOTALL),
    re.compile(r"<<-? ?'?(\w+)'?[^\n]*\n(?P<text>.*?)^ *\1$", re.MULTILINE | re.DOTALL),
)


def yaml_texts():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        text = page.read_text()
        for match in (match for block in BLOCKS for match in block.finditer(text)):
            line = text.count("\n", 0, match.start()) + 1
            yield f"{page.relative_to(ROOT)}:{line}", textwrap.dedent(match["text"])
    for path in sorted((ROOT / "docs").rglob("*.yaml")):
        yield str(path.relative_to(ROOT)), path.read_text()


def configs():
    """Config files, and the `config` of Helm values."""
    for where, text in yaml_texts():
        if re.search(rf"^ *({'|'.join(KEYS)}|config):", text, re.MULTILINE):
            for document in yaml.safe_load_all(text):
                config = document.get("config", document)
                if KEYS & config.keys():
                    yield pytest.param(config, id=where)


CONFIGS = list(configs())


def switched_off(config):
    return {name for name, each in config.get("plugins", {}).items() if not each.get("enabled", 1)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with on_the_path(install(EXAMPLES / "plugin", tmp_path_factory.mktemp("site"))) as site:
        yield site


def test_the_pages_that_show_a_config_are_found():
    pages = {each.id.partition(":")[0] for each in CONFIGS}
    assert pages >= {f"docs/{name}.md" for name in ("configuration", "gpus", "packing")}
    assert "docs/examples/plugin/config.yaml" in pages


@pytest.mark.parametrize("config", CONFIGS)
def test_a_config_drops_no_plugin_that_it_does_not_name(config):
    defaults, kept = ({each.name for each in c.plugins} for c in (Config(), Config.parse(config)))
    assert defaults - kept == switched_off(config)


@pytest.mark.parametrize("config", CONFIGS)
def test_two_equal_teams_get_equal_shares(config, site, muster, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    pods = [pod(f"{t}{n}", 1, labels={"muster.dev/queue": t}) for t in "ab" for n in range(8)]
    manifests = yaml.safe_dump_all([*nodes(1, 8), queue("a"), queue("b"), *pods])
    flags = "-f", "-", "-o", "json", "--config", tmp_path / "config.yaml"
    result = muster("simulate", *flags, stdin=manifests.encode())
    assert result.returncode == 0, result.stderr
    if not switched_off(config) & {"fairshare", "victims"}:
        assert "muster: " not in result.stderr
    if "fairshare" not in switched_off(config):
        teams = Counter(p["name"][0] for p in json.loads(result.stdout)["pods"] if p["node"])
        assert teams == {"a": 4, "b": 4}
