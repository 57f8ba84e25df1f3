"""Whether one gang may be tried at all. No node, and no other gang, is looked at."""

from collections.abc import Container

from muster.model import limits
from muster.model.causes import Cause, Reason
from muster.model.errors import quoted
from muster.model.gangs import Dialect
from muster.model.quorum import LEADERS, Path, Quorum, Tally
from muster.state.gangs.gang import Gang
from muster.state.gangs.members import Stage
from muster.state.gangs.status import GangStatus, count_members
from muster.state.gangs.subgroups import UNNAMED, why_no_blocks


def why_unready(
    gang: Gang, status: GangStatus, priority_classes: Container[str], now: float
) -> Cause | None:
    spec = status.spec
    if problem := spec.problem or (status.quorum and why_no_blocks(spec)):
        return Cause(problem.reason, f"Gang {gang.key}: {problem.message}")
    if status.minimum is None:
        return _why_unsized(gang, status)
    try:
        limits.GANG_SIZE.check(max(status.minimum, size_of(gang)))
        limits.check_gang(spec)
    except limits.LimitError as error:
        return Cause(Reason.INVALID, f"Gang {gang.key} is too large: {error}.")
    if has_timed_out(gang, status, now):
        message = f"Pods could not be scheduled since PodGroup {gang.key} was timed out"
        return Cause(Reason.TIMED_OUT, message)
    # Gödel alone waits for a missing class. The other dialects go by their pods' priority.
    class_name = spec.priority_class if gang.key.dialect is Dialect.GODEL else None
    if class_name and class_name not in priority_classes:
        message = f"PodGroup {gang.key} names PriorityClass {quoted(class_name)}, which is missing."
        return Cause(Reason.INVALID, message)
    return _why_incomplete(gang, status, status.minimum)


def has_timed_out(gang: Gang, status: GangStatus, now: float) -> bool:
    """Gödel's final phase. Once the gang has had a plan, it can no longer come."""
    group = status.pod_group
    if group is None or group.timed_out:
        return group is not None
    planned = gang.plan or gang.planned_under == group.uid or not group.needs_lock
    begun = planned or gang.members.bound or status.counted
    return group.deadline is not None and now >= group.deadline and not begun


def size_of(gang: Gang) -> int:
    return len(gang.members.pending) + len(gang.members.bound)


def _why_incomplete(gang: Gang, status: GangStatus, minimum: int) -> Cause | None:
    quorum, members = status.to_place, gang.members
    if (short := quorum.root.min_pods - len(members.pending)) > 0:
        message = f"Gang {gang.key} has {minimum - short} of the {minimum} members that it needs"
        if gated := members.count(Stage.GATED):
            message += f"; scheduling gates hold back {gated} more"
        return Cause(Reason.WAITING_FOR_MEMBERS, f"{message}.", topic="members")
    if not quorum.root.groups:
        return None
    counts = count_members(gang, quorum, Stage.PENDING)
    if unmet := quorum.root.unmet(counts):
        return _lacks(gang, quorum, *unmet)
    if quorum.by_subgroup and members.pending and not status.needed:
        paths = dict.fromkeys(map(quorum.path, members.pending.values()))
        causes = [why_short(gang, quorum, counts, path) for path in paths]
        return causes[0] if all(causes) else None
    return None


def why_short(gang: Gang, quorum: Quorum, counts: Tally, path: Path) -> Cause | None:
    """Why the pending members of one sub-group cannot join the gang, given all that are pending."""
    for at in (path[:depth] for depth in range(len(path), 0, -1)):
        if missing := quorum.root.at(at).missing(counts, at):
            return _lacks(gang, quorum, at, missing)
    return None


def _lacks(gang: Gang, quorum: Quorum, path: Path, short: int) -> Cause:
    if path[-1] == LEADERS and len(path) > (not quorum.by_subgroup):
        message = f"Gang {gang.key} cannot start while scheduling gates hold back its leader."
    elif path[-1].startswith(UNNAMED):
        message = f"Gang {gang.key} needs another sub-group, none of whose {short} members exist."
    else:
        kind = "in the sub-group" if quorum.by_subgroup else "in the role"
        where = "from the Job" if quorum.by_owner else kind
        message = f"Gang {gang.key} needs {short} more {where} {quoted('/'.join(path))}."
    return Cause(Reason.WAITING_FOR_MEMBERS, message, topic=f"role {path}")


def _why_unsized(gang: Gang, status: GangStatus) -> Cause:
    if gang.members.needing_pod_group or (status.pod_group is None and not gang.members.all):
        return Cause(Reason.WAITING_FOR_POD_GROUP, f"PodGroup {gang.key} does not exist.")
    if problem := status.spec.size_problem:
        return Cause(problem.reason, f"Gang {gang.key}: {problem.message}")
    return Cause(
        Reason.WAITING_FOR_POD_GROUP,
        f"The size of gang {gang.key} is unknown: a PodGroup of that name does not exist, no "
        "member has muster.dev/min-member, and no Job owns it.",
    )
