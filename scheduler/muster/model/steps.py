"""Writes that must succeed before any pod of a plan is bound."""

from msgspec import Struct

from muster.model.gangs import GangKey


class Step(Struct, frozen=True):
    pass


class LockPodGroup(Step, frozen=True):
    """Take Gödel's lock, after which the PodGroup can no longer time out."""

    group: GangKey
    uid: str
