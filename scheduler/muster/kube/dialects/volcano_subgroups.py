"""Reads `subGroupPolicy` and `networkTopology` of Volcano's PodGroup."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from muster.kube.dialects.settings import gang_name, unsupported
from muster.model import limits
from muster.model.errors import InputError, quoted
from muster.model.gangs import GangSpec
from muster.model.ranks import VOLCANO_TASK
from muster.model.selectors import LabelSelector
from muster.model.subgroups import SubGroup, SubGroupRule
from muster.model.topologies import ANY_TIER, NAMED_TIER, TIER
from muster.model.wire import Selector, Wire

_MIXED = "minTaskMember beside a subGroupPolicy whose labelSelector names no one " + VOLCANO_TASK


class NetworkTopology(Wire, frozen=True):
    mode: Literal["hard", "soft", ""] = ""  # Hard, unless nothing at all is stated.
    highest_tier_allowed: int | None = None
    highest_tier_name: str | None = None


class Policy(Wire, frozen=True):
    name: str = ""
    sub_group_size: int = 1
    min_sub_groups: int = 0
    label_selector: Selector | None = None
    match_label_keys: tuple[str, ...] | None = None
    network_topology: NetworkTopology | None = None


def topology_keys(rule: NetworkTopology | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those required, and those preferred. In either mode, the lowest tier that fits is best."""
    if rule is None or rule == NetworkTopology():
        return (), ()
    tier, name = rule.highest_tier_allowed, rule.highest_tier_name
    if tier is not None and name:
        raise InputError("networkTopology has both highestTierAllowed and highestTierName")
    if tier is not None and not 0 <= tier < 2**31:
        raise InputError(f"highestTierAllowed is {tier}")
    limits.NAME_LENGTH.check(len(name or ""))
    highest = f"{NAMED_TIER}{name}" if name else ANY_TIER if tier is None else f"{TIER}{tier}"
    return () if rule.mode == "soft" else (highest,), (ANY_TIER,)


def read_policies(policies: Sequence[Policy], roles: Mapping[str, int]) -> GangSpec:
    """A group for each policy, within that of its role if `roles` gives the role a minimum."""
    limits.SUBGROUP_RULES.check(len(policies))
    groups: dict[str, dict[str, SubGroup]] = defaultdict(dict)  # By role, then by name.
    rules = []
    for number, policy in enumerate(policies, start=1):
        name = gang_name(policy.name or f"policy-{number}")
        selector = (policy.label_selector or Selector()).read()
        if (role := _role_of(selector)) is None and roles:
            return GangSpec(problem=unsupported(_MIXED))
        above = (role,) if role and role in roles else ()
        siblings = groups["".join(above)]
        if name in siblings or (name in roles and not above):
            raise InputError(f"subGroupPolicy has the name {quoted(name)} twice")
        siblings[name] = _group(name, policy)
        keys = policy.match_label_keys or None
        limits.SUBGROUP_KEYS.check(len(keys or ()))
        # With no keys to tell them apart, the pods that a policy selects are one sub-group.
        rules.append(SubGroupRule(selector, (*above, name, *(() if keys else ("all",))), keys))
    of_roles = (SubGroup(role, roles[role], (*groups[role].values(),)) for role in sorted(roles))
    root = SubGroup(groups=(*of_roles, *groups[""].values()))
    return GangSpec(subgroups=root, subgroup_rules=tuple(rules))


def _group(name: str, policy: Policy) -> SubGroup:
    size, least = policy.sub_group_size, policy.min_sub_groups
    if size < 1 or least < 0:
        wrong = f"subGroupSize of {size}" if size < 1 else f"minSubGroups of {least}"
        raise InputError(f"the subGroupPolicy {quoted(name)} has a {wrong}")
    if least > 1 and not policy.match_label_keys:
        raise InputError(
            f"the subGroupPolicy {quoted(name)} needs matchLabelKeys to make {least} sub-groups"
        )
    required, preferred = topology_keys(policy.network_topology)
    each = SubGroup(min_pods=size, required_topology=required, preferred_topology=preferred)
    return SubGroup(name, each=each, min_groups=least)


def _role_of(selector: LabelSelector) -> str | None:
    terms = (
        each for each in selector.requirements if (each.key, each.operator) == (VOLCANO_TASK, "In")
    )
    return next((each.values[0] for each in terms if len(each.values) == 1), None)
