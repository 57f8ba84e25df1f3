"""Warnings about a config whose plugins leave a policy out, for the log, doctor and simulate."""

from collections.abc import Container

VICTIMS, FAIR_SHARE = "victims", "fairshare"  # Each is named after the built-in plugin for it.
ALLOCATE = "allocate"  # The action that must have failed before any other of ours does anything.
EVICTING_ACTIONS = ("consolidate", "reclaim", "preempt")

_REMEDY = "`tiers` replaces the default plugins; use `plugins` to change one and keep the rest."


def policy_warnings(missing: Container[str], *, has_queues: bool) -> list[str]:
    """`missing` is `Framework.missing_policies`."""
    warnings = []
    if VICTIMS in missing:
        warnings.append(
            "The config evicts pods but has no victim policy, so it does not prefer victims of low "
            f"priority or small size. Add the plugin `{VICTIMS}`. {_REMEDY}"
        )
    if FAIR_SHARE in missing and has_queues:
        warnings.append(
            "The cluster has Queues but the config has no fair share, so weights do nothing and "
            f"the first queue to ask can take everything. Add the plugin `{FAIR_SHARE}`. {_REMEDY}"
        )
    if ALLOCATE in missing:
        warnings.append(
            f"The config lists `reclaim`, `preempt` or `reserve` before `{ALLOCATE}`, where they "
            f"do nothing: they help only a gang that `{ALLOCATE}` has refused. List that first."
        )
    return warnings
