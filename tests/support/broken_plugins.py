"""Plugins that go wrong for the pods that ask them to. `entry_points` lets a service find them."""

import os

from muster.framework import Cause, Patch, Plugin, Reason, Step
from muster.model.catalog import PriorityClass
from tests.support.command import ROOT

FAULT = "example.com/fault"
VERSION = "example.com/version"


class Unregistered(Step, frozen=True):
    pass


class Label(Step, frozen=True):
    """Labels a ConfigMap, in two patches that each name the version that the pod states."""

    key: str
    version: str
    value: str | None
    fault: str


def _write(step):
    for key in ("first", "second"):
        if step.fault == ("write" if step.value else "undo"):
            raise KeyError("oops")
        metadata = {"resourceVersion": step.version, "labels": {key: step.value}}
        yield Patch("v1", "configmaps", step.key, {"metadata": metadata})


class Faulty(Plugin):
    def on_plugin_init(self, framework):
        undo = lambda step: Label(step.key, step.version, None, step.fault)  # noqa: E731
        framework.add_step(Label, _write, undo=undo, simulate=None)
        framework.add_pre_bind_fn(self._pre_bind)

    def setup_bind_context_extension(self, state, context):
        pod = context.pod
        match pod.annotations.get(FAULT):
            case "unregistered":
                context.steps.append(Unregistered())
            case "wait":
                context.extensions["faulty"] = True
            case str(fault):
                key, version = f"{pod.namespace}/labelled", pod.annotations.get(VERSION, "")
                context.steps.append(Label(key, version, "yes", fault))

    def _pre_bind(self, context, catalog):
        if "go" not in catalog.of(PriorityClass):
            return Cause(Reason.REFUSED, "There is no PriorityClass go.")
        return None


def entry_points(folder, name="faulty", plugin=f"{__name__}:Faulty"):
    """The environment in which `muster` has a plugin, by default `faulty`."""
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[muster.plugins]\n{name} = {plugin}\n")
    return {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT)))}
