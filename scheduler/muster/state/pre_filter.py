"""Whether a gang may be tried at all, and with which other gangs. No node is looked at."""

from muster.model import limits
from muster.model.catalog import PriorityClass
from muster.model.causes import Cause, Reason
from muster.model.errors import quoted
from muster.model.gangs import Dialect
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.members import Stage
from muster.state.quorum import Standing, standing_of


def pre_filter(books: Books, gang: Gang, now: float) -> dict[Gang, Standing] | Cause:
    """The gangs that must start together with this one, itself first, or why it must wait."""
    circle = {gang: standing_of(books, gang)}
    if gang.key.dialect is Dialect.NONE:
        return circle
    if cause := _unready(books, gang, circle[gang], now):
        return cause
    unvisited = [] if gang.conduct.started else [gang]
    joined: set[tuple[str, Dialect]] = set()  # Gangs of a group mostly all name each other.
    while unvisited:
        member = unvisited.pop()
        for gang_id in circle[member].spec.gang_group or ():
            if (gang_id, member.key.dialect) in joined:
                continue
            sibling = books.gangs.named(gang_id, member.key.dialect)
            if gang_id == str(member.key) or sibling in circle:
                continue
            standing = standing_of(books, sibling) if sibling else None
            foreign = not gang_id.startswith(f"{member.key.namespace}/")
            # Nothing about another namespace's gang is told until that gang has agreed.
            if foreign and not (standing and str(member.key) in (standing.spec.gang_group or ())):
                problem = f"is missing, or does not name {member.key} in its own gang group."
                return _sibling_wait(gang, gang_id, problem)
            if sibling is None or standing is None:
                return _sibling_wait(gang, gang_id, "does not exist yet.")
            if sibling.conduct.started:
                continue
            if cause := _unready(books, sibling, standing, now):
                return _sibling_wait(gang, gang_id, f"is not ready. {cause.message}", cause)
            circle[sibling] = standing
            unvisited.append(sibling)
            joined.add((gang_id, member.key.dialect))
            if len(circle) > limits.GANG_GROUP_SIZE.most:
                return _group_too_large(gang, limits.GANG_GROUP_SIZE)
    if len(circle) > 1 and sum(map(_size, circle)) > limits.GANG_SIZE.most:
        return _group_too_large(gang, limits.GANG_SIZE)
    return circle


def timed_out(gang: Gang, standing: Standing, now: float) -> bool:
    """Gödel's final phase. Once the lock for binding is taken, it can no longer come."""
    group = standing.pod_group
    if group is None or group.timed_out:
        return group is not None
    begun = not group.needs_lock or gang.conduct.launch or gang.members.bound or standing.counted
    return group.deadline is not None and now >= group.deadline and not begun


def _unready(books: Books, gang: Gang, standing: Standing, now: float) -> Cause | None:
    spec, members = standing.spec, gang.members
    if spec.problem:
        return Cause(spec.problem.reason, f"Gang {gang.key}: {spec.problem.message}")
    if standing.minimum is None:
        return _unsized(gang, standing)
    try:
        limits.GANG_SIZE.check(max(standing.minimum, _size(gang)))
        limits.check_gang(spec)
    except limits.LimitError as error:
        return Cause(Reason.INVALID, f"Gang {gang.key} is too large: {error}.")
    if timed_out(gang, standing, now):
        message = f"Pods could not be scheduled since PodGroup {gang.key} was timed out"
        return Cause(Reason.TIMED_OUT, message)
    # Gödel alone waits for a missing class. The other dialects go by their pods' priority.
    class_name = spec.priority_class if gang.key.dialect is Dialect.GODEL else None
    if class_name and class_name not in books.catalog.of(PriorityClass):
        message = f"PodGroup {gang.key} names PriorityClass {quoted(class_name)}, which is missing."
        return Cause(Reason.INVALID, message)

    if len(members.pending) < standing.needed:
        present = standing.minimum - standing.needed + len(members.pending)
        message = f"Gang {gang.key} has {present} of the {standing.minimum} members that it needs"
        if gated := members.count(Stage.GATED):
            message += f"; scheduling gates hold back {gated} more"
        return Cause(Reason.WAITING_FOR_MEMBERS, f"{message}.", topic="members")
    for role, needed in standing.roles_needed.items():
        if (missing := needed - members.roles.get((Stage.PENDING, role), 0)) > 0:
            message = f"Gang {gang.key} needs {missing} more in the role {quoted(role)}."
            return Cause(Reason.WAITING_FOR_MEMBERS, message, topic=f"role {role}")
    return None


def _size(gang: Gang) -> int:
    return len(gang.members.pending) + len(gang.members.bound)


def _group_too_large(gang: Gang, limit: limits.Limit) -> Cause:
    message = f"The gang group of {gang.key}, with all that it leads to, has {limit.complaint}."
    return Cause(Reason.INVALID, message)


def _unsized(gang: Gang, standing: Standing) -> Cause:
    if gang.members.needing_pod_group or (standing.pod_group is None and not gang.members.all):
        return Cause(Reason.WAITING_FOR_POD_GROUP, f"PodGroup {gang.key} does not exist.")
    if problem := standing.spec.size_problem:
        return Cause(problem.reason, f"Gang {gang.key}: {problem.message}")
    return Cause(
        Reason.WAITING_FOR_POD_GROUP,
        f"The size of gang {gang.key} is unknown: a PodGroup of that name does not exist, no "
        "member has muster.dev/min-member, and no Job owns it.",
    )


def _sibling_wait(gang: Gang, sibling_id: str, problem: str, cause: Cause | None = None) -> Cause:
    return Cause(
        Reason.WAITING_FOR_MEMBERS,
        f"Gang {gang.key} starts together with {sibling_id}, which {problem}",
        topic=f"{sibling_id} {cause.key if cause else problem}",
    )
