"""The public plugin API. Import from this package, never from its modules."""

from muster.framework.accounts import Accounts, Ceiling, Credit, Tenant
from muster.framework.amender import Amender, Outdated, amended
from muster.framework.columns import Counts, Mask, Scores
from muster.framework.coordinator import Code, Holdings, QueueUnit, Status
from muster.framework.drafts import DraftState
from muster.framework.framework import Framework
from muster.framework.hints import Change, Depends, Scope
from muster.framework.holds import Hold, HoldKind
from muster.framework.kinds import OwnerKind, WatchedKind
from muster.framework.plans import (
    BindContext,
    Demand,
    Plan,
    QueuedGang,
    Refusal,
    SchedulingContext,
)
from muster.framework.plugin import (
    Action,
    Arguments,
    BindContextHandler,
    CycleState,
    Options,
    Plugin,
    PluginBuilder,
    get_action,
    get_plugin_builder,
    parse_arguments,
    register_action,
    register_plugin_builder,
)
from muster.framework.pod_index import PodIndex
from muster.framework.rows import NodeRow
from muster.framework.snapshot import Catalog, Groups, Nodes, Snapshot
from muster.framework.steps import Patch
from muster.framework.subsets import Room, Subset
from muster.framework.victims import Price, Victim
from muster.model.catalog import Entry, KindAccess
from muster.model.causes import Cause, Reason
from muster.model.gangs import GangSpec
from muster.model.owners import Layout, Member, OwnedGang, Role
from muster.model.pods import Pod
from muster.model.steps import Step
from muster.model.subgroups import SubGroup

__all__ = [
    "Accounts",
    "Action",
    "Amender",
    "Arguments",
    "BindContext",
    "BindContextHandler",
    "Catalog",
    "Cause",
    "Ceiling",
    "Change",
    "Code",
    "Counts",
    "Credit",
    "CycleState",
    "Demand",
    "Depends",
    "DraftState",
    "Entry",
    "Framework",
    "GangSpec",
    "Groups",
    "Hold",
    "HoldKind",
    "Holdings",
    "KindAccess",
    "Layout",
    "Mask",
    "Member",
    "NodeRow",
    "Nodes",
    "Options",
    "Outdated",
    "OwnedGang",
    "OwnerKind",
    "Patch",
    "Plan",
    "Plugin",
    "PluginBuilder",
    "Pod",
    "PodIndex",
    "Price",
    "QueueUnit",
    "QueuedGang",
    "Reason",
    "Refusal",
    "Role",
    "Room",
    "SchedulingContext",
    "Scope",
    "Scores",
    "Snapshot",
    "Status",
    "Step",
    "SubGroup",
    "Subset",
    "Tenant",
    "Victim",
    "WatchedKind",
    "amended",
    "get_action",
    "get_plugin_builder",
    "parse_arguments",
    "register_action",
    "register_plugin_builder",
]
