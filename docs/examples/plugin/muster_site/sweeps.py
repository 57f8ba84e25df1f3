"""Starts all the trials of a Sweep, a custom resource that owns their pods, as one gang."""

import msgspec

from muster.framework import Framework, Layout, Member, OwnerKind, Plugin, Pod, Role


class _Spec(msgspec.Struct):
    trials: int
    template: msgspec.Raw


class _Object(msgspec.Struct):
    spec: _Spec


class Sweep(Layout, frozen=True):
    def member(self, pod: Pod) -> Member:
        return Member("trial")


def read(raw: bytes) -> Layout:
    spec = msgspec.json.decode(raw, type=_Object).spec
    return Sweep(roles=(Role("trial", bytes(spec.template), spec.trials, spec.trials),))


class Sweeps(Plugin):
    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_owner_kind(OwnerKind("example.com/v1", "Sweep", "sweeps", read))
