"""What a plugin declares so that Muster can skip work: what a result depends on, what may wake."""

from collections.abc import Hashable
from enum import Flag, IntEnum, auto
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct


class Change(Flag):
    """Things that happen in a cluster, which may let a parked gang start."""

    NONE = 0
    NODE_ADDED = auto()
    NODE_REMOVED = auto()
    NODE_LABELS = auto()
    NODE_TAINTS = auto()  # A cordon counts as a taint, and so does a maintenance window.
    NODE_CAPACITY = auto()
    POD_PLACED = auto()
    POD_RELEASED = auto()  # A pod or a hold gave up some or all of its room.
    POD_CHANGED = auto()  # A placed pod was relabelled, or was bound or began to terminate.
    NAMESPACE = auto()
    STORAGE = auto()
    QUOTA = auto()  # A Queue, ResourceQuota or PodDisruptionBudget changed, or a tick passed.
    PLUGIN_OBJECT = auto()  # An object of a kind that a plugin has added.

    if not TYPE_CHECKING:
        # Every pod's event joins and tests changes, which `Flag` works out anew each time.
        __hash__ = object.__hash__
        __or__, __and__ = cache(Flag.__or__), cache(Flag.__and__)


class Scope(IntEnum):
    """How much of the cluster a hook reads to filter or score one node."""

    NODE = auto()  # The Node object alone.
    ROOM = auto()  # That, and how much of each resource is free on it.
    ROW = auto()  # That, and its pods.
    DOMAIN = auto()  # The rows that share its value of one label.
    CLUSTER = auto()  # Every row.


class Depends(Struct, frozen=True):
    """All that a hook's result for one pod depends on. Only what has changed is computed again."""

    scope: Scope
    key: Hashable = None  # What it reads from the pod. Pods with equal keys share results.
    domain: str = ""  # The node label, for Scope.DOMAIN.
    epoch: Hashable = None  # Stands for all else that it reads. A new value discards every result.
    # Whether placing another member can make the predicate accept a node that it refuses now.
    relaxes: bool = False
    # Whether all that a predicate reads beyond one row is a sum that members add to, as of quota.
    summed: bool = False
