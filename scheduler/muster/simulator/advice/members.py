"""Levers on the gang itself: its members, its quorum and its priority."""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from muster.model.catalog import PriorityClass
from muster.model.errors import counted
from muster.model.gangs import GangSpec, PodGroup
from muster.model.pods import Pod
from muster.simulator.advice.levers import Case, Change, Lever, Move, is_object_name, only, switch
from muster.state.events import Event, PodGroupUpdated, PodUpdated
from muster.state.views import GangStatus

MOST_NEW_MEMBERS = 10_000
_HIGHEST_USER_PRIORITY = 1_000_000_000


def completing(case: Case) -> Iterator[Lever]:
    if gated := [pod.name for pod in case.pods if pod.gated]:
        text = f"Remove the scheduling gates of {counted(len(gated), 'pod')}"
        ungate = case.edit_pods(lambda pod: structs.replace(pod, gated=False))
        yield only(case.offer(Change("RemoveGates", text, tuple(gated)), ungate))
    if not case.is_owned and (status := _status(case)):
        yield from _sizing(case) if status.minimum is None else _adding(case, status)


def lowering_quorum(case: Case) -> Iterator[Lever]:
    status = _status(case)
    if case.is_owned and not _states_its_size(case):
        return
    if status and not status.quorate:
        minimum = (status.minimum or 0) + len(case.expected)
    elif case.job and case.pods and case.pods[0].membership:
        minimum = case.pods[0].settings.min_member or len(case.pods)
    else:
        return
    highest = min(
        minimum - 1, len(case.pods) + len(case.expected) + (status.counted if status else 0)
    )
    # Whole blocks go, and the members that are in no block stay.
    block = case.spec.subgroup_size or 1
    loose = sum(not pod.membership.block for pod in case.pods if pod.membership) if status else 0
    too_few = 1 if case.is_owned else 0  # There, a size of one makes a gang of each pod.
    sizes = range(highest - (highest - loose) % block, too_few, -block)

    def at(step: int) -> Move:
        size = sizes[step - 1]
        text = f"Lower its quorum from {minimum} to {size}, if it can work with so few"
        change = Change("LowerQuorum", text, values={"minMember": str(size)})
        edit = case.state(GangSpec(min_member=size))
        return case.offer(change, edit, in_place=not case.has_fixed_group)

    if sizes:
        yield Lever(at, len(sizes), combines=False)


def raising_priority(case: Case) -> Iterator[Lever]:
    own = max((pod.priority for pod in case.pods), default=0)
    classes = case.views.catalog.of(PriorityClass).values()
    higher = sorted(
        (each for each in classes if own < each.value <= _HIGHEST_USER_PRIORITY),
        key=lambda each: (each.value, each.never_evicts),
    )

    def at(step: int) -> Move:
        chosen = higher[step - 1]

        def named(spec: GangSpec) -> GangSpec:
            stated = spec.priority_class or not case.pods
            return structs.replace(spec, priority_class=chosen.key) if stated else spec

        def raised(pod: Pod) -> Pod:
            return structs.replace(pod, priority=chosen.value, never_evicts=chosen.never_evicts)

        template = case.edit_template(lambda each: structs.replace(each, priority_class=chosen.key))
        pods, settings = case.edit_pods(raised), case.edit_settings(named)
        text = f"Resubmit it with the PriorityClass {chosen.key}"
        change = Change("RaisePriority", text, (chosen.key,))
        return case.offer(change, lambda all_: template(pods(settings(all_))), in_place=False)

    if higher:
        yield Lever(at, len(higher), combines=False)


def _states_its_size(case: Case) -> bool:
    """A lower `min-member` would also undo the sub-groups that an owner gives its gang."""
    settings = case.pods[0].settings, *(each.settings for each in case.owners)
    return any(each.min_member for each in settings) and not case.spec.subgroups


def _status(case: Case) -> GangStatus | None:
    return case.status if case.pods and case.pods[0].membership and not case.job else None


def _sizing(case: Case) -> Iterator[Lever]:
    key, size = case.pods[0].gang_key, len(case.pods)
    values = {"minMember": str(size)}
    if any(pod.membership and pod.membership.needs_pod_group for pod in case.pods):
        group = PodGroup(key, f"new/{key}", "", case.copy.now, GangSpec(min_member=size))
        text = f"Create the {key.dialect} PodGroup {key.name}, for example with minMember: {size}"
        change = Change("CreatePodGroup", text, (key.name,), values)
        if is_object_name(key.name):
            yield switch(change, lambda objects: [*objects, PodGroupUpdated(group)])
    else:
        text = f'State its size, for example with the annotation muster.dev/min-member: "{size}"'
        change = Change("StateSize", text, values=values)
        yield switch(change, case.state(GangSpec(min_member=size)))


def _adding(case: Case, status: GangStatus) -> Iterator[Lever]:
    quorum = status.to_place
    if quorum.by_subgroup:
        return  # A copy of a member would not have the rank or the labels that are missing.
    roles = {} if quorum.by_owner else {k: v.min_pods for k, v in quorum.root.groups.items()}
    missing = Counter(roles) - Counter(pod.role for pod in case.pods)
    commonest = Counter(pod.role for pod in case.pods).most_common(1)[0][0]
    missing += Counter({commonest: status.needed - len(case.pods) - missing.total()})
    if not 0 < missing.total() <= MOST_NEW_MEMBERS:
        return
    likes = {pod.role: pod for pod in case.pods}
    models = {role: likes.get(role, case.pods[-1]) for role in missing}
    changes = tuple(
        Change(
            "AddMembers",
            f"Create {counted(count, 'more member')} like {models[role].name}"
            + (f", in the role {role}" if role else ""),
            (models[role].name,),
            {"count": str(count), "role": role},
        )
        for role, count in missing.items()
    )

    def add(objects: list[Event]) -> list[Event]:
        current = {each.pod.uid: each.pod for each in objects if isinstance(each, PodUpdated)}
        new = (
            _sibling(current[models[role].uid], role, number, case.copy.now)
            for number, role in enumerate(missing.elements())
        )
        return [*objects, *map(PodUpdated, new)]

    yield Lever(lambda _: Move(changes, add))


def _sibling(pod: Pod, role: str, number: int, now: float) -> Pod:
    assert pod.membership is not None
    return structs.replace(
        pod,
        uid=f"{pod.uid}+{number}",
        name=f"{pod.name}+{number}",
        created=now,
        gated=False,
        generated_claims=None,
        devices=(),
        membership=structs.replace(pod.membership, role=role),
    )
