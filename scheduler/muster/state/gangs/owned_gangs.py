"""Asks an owner's kind for a member or a gang, and turns the answer into the state's own values.

A kind is plugin code that reads what a tenant wrote, so each answer is checked and bounded.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from itertools import islice
from typing import TypeVar

import msgspec
from msgspec import structs

from muster.framework.guard import PluginError
from muster.model import limits
from muster.model.catalog import Job, Template
from muster.model.causes import Cause, Reason
from muster.model.constraints import PodTerm, Shape, Toleration
from muster.model.errors import InputError, quoted
from muster.model.gangs import Dialect, GangKey, GangSpec, Membership, PodGroup
from muster.model.owners import Member, OwnerObject
from muster.model.pods import Pod
from muster.model.selectors import LabelSelector, Requirement
from muster.state.gangs.cache import GangCache
from muster.state.gangs.owner_chains import Chain
from muster.state.gangs.subgroups import in_its_subgroup, stated_tree

T = TypeVar("T")

TOO_MANY_STAND_INS = Cause(
    Reason.INVALID, f"with it, its namespace would have {limits.STAND_INS.complaint}."
)


def member_of(owner: OwnerObject, pod: Pod, gangs: GangCache) -> Member | Cause | None:
    """None for a pod that stands alone."""

    def ask() -> Member | None:
        if (member := owner.layout.member(pod)) is None:
            return None
        if not isinstance(member.rank, int | None) or type(member.subgroup) is not tuple:
            raise TypeError(f"{member!r} has a field of the wrong type")
        for text in (member.gang, member.run, member.leader, member.stage, *member.subgroup):
            limits.NAME_LENGTH.check(str.__len__(text))
        if owner.pod_sets and member.role not in owner.pod_sets:
            raise InputError(f"it has no role {quoted(member.role)}, which pod {pod.name} is in")
        return member if joins(owner, member.role, gangs) else None

    return _guarded(owner, ask)


def joins(owner: OwnerObject, role: str, gangs: GangCache) -> bool:
    """Whether the pods of a role will be members. No gang may wait for any others."""
    template = _template(owner, role)
    if template is None:
        return True
    if template.membership or template.settings.min_member == 1:
        return False
    if template.scheduling_group and gangs.pod_group_of(template.scheduling_key):
        return False
    if template.scheduler_name in gangs.scheduler_names:
        return True
    # If no template names us, then a webhook or the operator does it for every pod.
    templates = (_template(owner, each) for each in owner.pod_sets)
    return not any(each and each.scheduler_name in gangs.scheduler_names for each in templates)


def names_pod_group(owner: OwnerObject, key: GangKey) -> bool:
    templates = filter(None, (_template(owner, role) for role in owner.pod_sets))
    return any(each.scheduling_group and each.scheduling_key == key for each in templates)


def membership(key: GangKey, member: Member, settings: GangSpec) -> Membership:
    role = f"{member.role}/{member.stage}" if member.stage else member.role
    return Membership(
        Dialect.OWNER, key.name, settings, role, False, key.run, member.rank, member.subgroup
    )


def pod_group(
    group: PodGroup,
    chain: Chain,
    pod: Pod,
    jobs: Collection[Job],
    gangs: GangCache,
    most_stand_ins: int,
) -> PodGroup:
    """`group` with the settings and the later stages of the gang that `pod` is in."""
    owner, settings = chain.owners[0], chain.settings
    roles = {r.name: r for r in owner.layout.roles if joins(owner, r.name, gangs)}

    def ask() -> PodGroup:
        spec, members = owner.layout.gang(pod, roles, jobs)
        _check_types(spec)
        later = list(islice(members, limits.GANG_SIZE.most + 1))
        templates = [*filter(None, (pod, *(_template(owner, role) for role in roles)))]
        stated = settings.min_member or max(
            (each.settings.min_member or 0 for each in templates), default=0
        )
        if owner.layout.min_member is not None and not stated:
            stated = max(min(owner.layout.min_member, sum(r.total for r in roles.values())), 1)
        if stated:
            spec, later = _resized(spec, later, stated)
        if len(roles) == 1:  # A quorum with no roles is the same, and is quicker to count.
            spec = structs.replace(spec, role_minimums=None)
        if spec.role_minimums and any(each.settings.subgroup_size for each in templates):
            # The roles that are not cut into blocks need their place in the tree too.
            spec = structs.replace(spec, subgroups=stated_tree(spec))
        limits.check_gang(spec)
        limits.GANG_SIZE.check(len(later))
        wider = settings.required_topology or pod.settings.required_topology or ()
        levels = tuple(dict.fromkeys((*wider, *(spec.required_topology or ()))))
        own = GangSpec(
            min_member=spec.min_member or 1,
            required_topology=levels if spec.required_topology else None,
        )
        spec = own.over(settings).over(spec)
        if len(later) > most_stand_ins:
            return structs.replace(group, spec=structs.replace(spec, problem=TOO_MANY_STAND_INS))
        blocks = spec.over(pod.settings)
        return structs.replace(group, spec=spec, later_stages=_stages(group, owner, later, blocks))

    answer = _guarded(owner, ask)
    if isinstance(answer, Cause):
        return structs.replace(group, spec=GangSpec(problem=answer).over(settings))
    return answer


def _guarded(owner: OwnerObject, ask: Callable[[], T]) -> T | Cause:
    try:
        return ask()
    except (InputError, msgspec.DecodeError) as error:
        return Cause(Reason.INVALID, f"its {owner.kind} {owner.name} is invalid: {error}.")
    except (Exception, SystemExit) as error:
        return PluginError(f"The plugin for {owner.kind}", error).cause


def _check_types(spec: GangSpec) -> None:
    """A wrong type must fail here, where its plugin gets the blame, and not later in the state."""
    try:
        hash(spec)
        msgspec.convert(msgspec.to_builtins(spec), GangSpec)
    except msgspec.ValidationError as error:
        raise TypeError(f"its GangSpec has a field of the wrong type: {error}") from error


def _template(owner: OwnerObject, role: str) -> Pod | None:
    pod_set = owner.pod_sets.get(role)
    return pod_set.template.pod if pod_set and isinstance(pod_set.template, Template) else None


def _resized(spec: GangSpec, later: list[Member], size: int) -> tuple[GangSpec, list[Member]]:
    """A smaller quorum keeps a pod of each role if it can, and lone masters and heads first."""
    if size >= (whole := spec.min_member or 0):
        return structs.replace(spec, min_member=size), later
    late = {member.role for member in later}
    # Every role stays, even with no minimum, since each is cut into blocks by itself.
    counts = dict(spec.role_minimums or ())
    least = {role: int(count == 1 and role not in late) for role, count in counts.items()}
    if (rest := size - sum(least.values())) <= 0:
        least = dict.fromkeys(least, 0)
    elif len(others := [role for role in least if not least[role]]) == 1:
        least[others[0]] = rest
    elif rest >= len(present := [role for role in others if counts[role] and role not in late]):
        least |= dict.fromkeys(present, 1)
    minimums = tuple(least.items()) or None
    spec = structs.replace(spec, min_member=size, role_minimums=minimums, subgroups=None)
    return spec, later[: max(size - (whole - len(later)), 0)]


def _stages(
    group: PodGroup, owner: OwnerObject, later: list[Member], spec: GangSpec
) -> Mapping[str, tuple[Pod, ...]]:
    stages: dict[str, list[Pod]] = defaultdict(list)
    for member in later:
        if isinstance(template := owner.pod_sets[member.role].template, Cause):
            raise InputError(f"in its role {quoted(member.role)}: {template.message.rstrip('.')}")
        pod = template.pod
        its = membership(group.key, member, pod.settings)
        name = f"{group.key.name}-{its.role.replace('/', '-')}-{len(stages[its.role])}"
        stand_in = structs.replace(
            pod,
            uid=f"{group.uid}/{its.role}/{len(stages[its.role])}",
            name=name,
            labels={**pod.labels, **member.labels} if member.labels else pod.labels,
            created=group.created,
            shape=_as_admitted(pod.shape),
            membership=its,
            node="",
            expected=True,
        )
        if member.exclusive:
            value = f"{group.uid}/{'/'.join(member.subgroup)}"
            stand_in = _exclusive(stand_in, *member.exclusive, value)
        stages[its.role].append(in_its_subgroup(stand_in, spec))
    return {role: tuple(pods) for role, pods in stages.items()}


def _exclusive(pod: Pod, label: str, topology: str, value: str) -> Pod:
    others = LabelSelector((Requirement(label, "Exists"), Requirement(label, "NotIn", (value,))))
    term = PodTerm(topology, others, frozenset(), LabelSelector())
    shape = structs.replace(pod.shape, anti_affinity=(*pod.shape.anti_affinity, term))
    return structs.replace(pod, labels={**pod.labels, label: value}, shape=shape)


@lru_cache(maxsize=256)
def _as_admitted(shape: Shape) -> Shape:
    """Most GPU clusters add a toleration for each extended resource that a pod asks for."""
    extended = (name for name, _ in shape.requests if "/" in name)
    tolerations = (Toleration(name, "Exists", effect="NoSchedule") for name in extended)
    return structs.replace(shape, tolerations=(*shape.tolerations, *tolerations))
