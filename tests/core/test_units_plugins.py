"""The coordinator's five points, as a plugin meets them for units that have no pods."""

import pytest

from muster.framework import Code, Plugin, Status, register_plugin_builder
from tests.support.jobs import group, jobs, with_volcano
from tests.support.manifests import (
    queue,
    queued_job,
)


class Gate(Plugin):
    """Serves all five points, and does at each what the test has set for a unit."""

    def __init__(self, arguments):
        self.calls, self.verdicts = [], {}

    def tenant_name(self, unit, holdings):
        self._at("tenant_name", unit)
        return "team"

    def pre_filter(self, unit, holdings):
        return self._at("pre_filter", unit)

    def filter(self, unit, holdings):
        return self._at("filter", unit)

    def score(self, unit, holdings):
        self._at("score", unit)
        return len(unit.name)

    def pre_dequeue(self, unit, holdings):
        return self._at("pre_dequeue", unit)

    def _at(self, point, unit):
        self.calls.append((point, unit.key))
        verdict = self.verdicts.get((point, unit.name))
        if isinstance(verdict, Exception):
            raise verdict
        return verdict


def gated(*manifests):
    register_plugin_builder("gate", Gate)
    stages = ("preFilterPlugins", "scorePlugins", "preDequeuePlugins")
    coordinator = {stage: ["gate"] for stage in stages}
    coordinator |= {"tenantPlugin": "gate", "filterPlugins": ["quota", "gate"]}
    core = with_volcano(*manifests, config={"coordinator": coordinator})
    return core, core.framework.plugins["gate"]


def test_all_five_points_decide_about_jobs_and_groups():
    core, gate = gated(queue("team", limit=2))
    core.add(queued_job("a", "x"), queued_job("longest", "y"), group("long", 1))
    assert (core.resumed, core.phase("long")) == (["longest"], "Inqueue")
    for key in ("Job/default/longest", "PodGroup/default/long"):
        points = [point for point, each in gate.calls if each == key]
        assert points[:5] == ["tenant_name", "score", "pre_filter", "filter", "pre_dequeue"]


@pytest.mark.parametrize(
    ("point", "verdict"),
    [
        ("pre_filter", Status(Code.WAIT, ("not yet",))),
        ("filter", Status(Code.UNSCHEDULABLE, ("not yet",))),
        ("pre_dequeue", Status(Code.ERROR, ("not yet",))),
        *((point, OSError("not yet")) for point in ("tenant_name", "score", "filter")),
    ],
)
def test_a_plugins_objection_holds_one_unit_until_a_tick_finds_it_gone(point, verdict):
    core, gate = gated(queue("team"))
    gate.verdicts = {(point, "j0"): verdict, ("filter", "j1"): Status(Code.SKIP)}
    core.add(*jobs(2))
    assert core.resumed == ["j1"]
    assert "not yet" in core.events("j0")[-1][1]
    gate.verdicts = {}
    core.wait(30)
    assert core.resumed == ["j1", "j0"]
