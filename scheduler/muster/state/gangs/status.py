"""Resolves a gang's settings, size, run and quorum into the one value that everything else reads.

Live bound members count toward the quorum, and so do succeeded members of the same run. Failed and
terminating pods never do. A run is one PodGroup, or the Jobs that give the gang its size. For a
gang that has neither, a run lasts while any member lives, and goes on with new pods of its owner.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct, structs

from muster.model.catalog import Job, PriorityClass
from muster.model.causes import Cause, Reason
from muster.model.errors import quoted
from muster.model.gangs import DEFAULT_WAIT_SECONDS, Dialect, GangSpec, MatchPolicy, PodGroup
from muster.model.pods import Pod
from muster.model.quorum import Group, Path, Quorum, Tally, tally
from muster.state.gangs import subgroups
from muster.state.gangs.gang import Gang
from muster.state.gangs.members import LIVE, Stage
from muster.state.gangs.phases import HalfBound
from muster.state.gangs.successes import Success

_ONE_POD = Quorum(Group(1))
_NO_POD = Quorum(Group())


class GangStatus(Struct, frozen=True):
    spec: GangSpec  # The PodGroup's settings, over those of the members.
    priority: int
    pod_group: PodGroup | None = None
    jobs: Sequence[Job] = ()
    quorum: Quorum | None = None  # None until something gives the size.
    run: str = ""
    counts: Tally = {}  # The members that count toward the quorum already.
    successes: Sequence[Success] = ()  # Those to store on a member. None if Jobs give the size.
    quorate: bool = False
    to_place: Quorum = _NO_POD  # What a plan must satisfy with pending members.
    # Stand-ins for the later stages that have no pod yet. `quorum` does not count on them.
    expected: Sequence[Pod] = ()
    with_expected: Quorum = _NO_POD  # Like `to_place`, for pending members and stand-ins together.
    whole: Quorum | None = None  # Like `quorum`, but counting on the stand-ins.

    @property
    def minimum(self) -> int | None:
        if self.quorum is None:
            return None
        root = self.quorum.root
        return root.missing({}) if self.quorum.by_subgroup else root.min_pods

    @property
    def counted(self) -> int:
        return self.counts.get((), 0)

    @property
    def needed(self) -> int:
        return self.to_place.root.missing({})

    @property
    def preemptible(self) -> bool:
        return self.spec.preemptible is not False

    @property
    def wait_seconds(self) -> float:
        return self.spec.wait_seconds or DEFAULT_WAIT_SECONDS

    def is_quorate(self, plus: Iterable[Pod] = (), minus: Iterable[Pod] = ()) -> bool:
        """Whether the quorum would be met if further pods counted, or some counted ones did not."""
        if self.quorum is None:
            return False
        counts = Counter(self.counts) + tally(map(self.quorum.path, plus))
        return not self.quorum.root.missing(counts - tally(map(self.quorum.path, minus)))

    def with_nothing_to_place(self) -> "GangStatus":
        return structs.replace(self, to_place=_NO_POD)


def of_plain_pod(pod: Pod | None, spec: GangSpec) -> GangStatus:
    return GangStatus(spec, pod.priority if pod else 0, quorum=_ONE_POD, to_place=_ONE_POD)


def resolve(
    gang: Gang,
    spec: GangSpec,
    group: PodGroup | None,
    jobs: list[Job],
    classes: Mapping[str, PriorityClass],
) -> GangStatus:
    members = gang.members
    named, lead = classes.get(spec.priority_class or ""), members.lead
    priority = named.value if named else spec.priority or (lead.priority if lead else 0)
    by_jobs = group is None and spec.min_member is None and gang.key.dialect is Dialect.MUSTER
    quorum = _of_jobs(jobs) if by_jobs else _as_stated(spec, jobs)
    if quorum is None or (group is None and members.needing_pod_group):
        return GangStatus(spec, priority, group, jobs)

    successes = _successes(gang, group, jobs, quorum.root.min_pods, by_jobs=by_jobs)
    expected = _expected(gang, group, successes) if group and group.later_stages else []
    if subgroups.has_subgroups(spec):
        quorum, problem = _with_subgroups(gang, spec, quorum, successes, expected)
        spec = structs.replace(spec, problem=spec.problem or problem)
    whole = quorum
    if expected:
        quorum = quorum.remaining(tally(map(quorum.path, expected)))
    counts = count_members(gang, quorum, Stage.BOUND)
    if successes or jobs:
        counts += _count_successes(gang, quorum, successes, jobs, by_jobs=by_jobs)
    if group or by_jobs:
        run = group.uid if group else jobs[0].uid
    else:
        run = gang.record.run if gang.record else next((each.run for each in successes), "")
    quorate = not quorum.root.missing(counts)
    matching = {**counts, (): _matching(gang, spec, quorum, counts[()])}
    unrecorded = () if by_jobs and not quorum.by_subgroup else tuple(successes)
    return GangStatus(
        spec,
        priority,
        group,
        jobs,
        quorum,
        run,
        counts,
        unrecorded,
        quorate,
        _to_place(gang, quorum, matching),
        expected,
        _to_place(gang, whole, matching) if expected else _NO_POD,
        whole,
    )


def count_members(gang: Gang, quorum: Quorum, stage: Stage) -> Counter[Path]:
    """The tally of a gang's live members in one stage, at a cost that grows only with the tree."""
    members = gang.members
    counts: Counter[Path] = Counter()
    counts[()] = members.count(stage)
    if quorum.by_subgroup:
        for (its_stage, path), count in members.paths.items():
            for depth in range(len(path) if its_stage is stage else 0):
                counts[path[: depth + 1]] += count
    elif quorum.by_owner:
        for (its_stage, owner), count in members.owners.items():
            counts[(owner.name if owner else "",)] += count * (its_stage is stage)
    else:
        for role in quorum.root.groups:
            counts[(role,)] = members.roles.get((stage, role), 0)
    if quorum.leaders:
        counts.update(
            quorum.path(pod) for pod in members.leaders(stage) if pod.uid in quorum.leaders
        )
    return counts


def spare_members(
    gang: Gang, status: GangStatus, pods: Sequence[Pod], leaving: Container[str]
) -> list[Pod]:
    """The first of these bound members that a gang can lose, beside those that are `leaving`."""
    quorum, counts = with_spares(gang, status, leaving)
    return quorum.spare(counts, pods) if counts else []


def with_spares(gang: Gang, status: GangStatus, leaving: Container[str]) -> tuple[Quorum, Tally]:
    """A gang's quorum with its leaders, and its members that stay. No tally if none is spare."""
    has_spares = status.counted > (status.minimum or 0) and not status.spec.evicted_whole
    if status.quorum is None or not has_spares:
        return _NO_POD, {}
    staying = [pod for pod in gang.members.leaders(Stage.BOUND) if pod.uid not in leaving]
    quorum = status.quorum.with_leaders(staying)
    counts = count_members(gang, quorum, Stage.BOUND) | Counter(status.counts)
    gone = (pod for uid, pod in gang.members.bound.items() if uid in leaving)
    counts.subtract(tally(map(quorum.path, gone)))
    return quorum, counts


def _to_place(gang: Gang, quorum: Quorum, counts: Tally) -> Quorum:
    rest = quorum.remaining(counts)
    if not rest.root.missing({}):
        return rest
    return rest.with_leaders(gang.members.leaders(Stage.PENDING, Stage.GATED))


def _expected(gang: Gang, group: PodGroup, successes: Iterable[Success]) -> list[Pod]:
    begun = {role for _, role in gang.members.roles} | {each.role for each in successes}
    return [pod for role, pods in group.later_stages.items() if role not in begun for pod in pods]


def _with_subgroups(
    gang: Gang,
    spec: GangSpec,
    flat: Quorum,
    successes: Mapping[Success, int],
    expected: Iterable[Pod],
) -> subgroups.Tree:
    members = gang.members
    paths = Counter(pod.membership.path for pod in expected if pod.membership)
    paths[()] += sum(map(members.count, LIVE)) - sum(members.paths.values())
    for (_, path), count in members.paths.items():
        paths[path] += count
    for success, count in successes.items():
        paths[success.path] += count
    leaders = [pod.membership.path for pod in members.leaders(*LIVE) if pod.membership]
    tree = subgroups.build(spec, flat.root.min_pods, paths, leaders)
    if spec.subgroups is None and (uncut := _roles_outside(gang, spec, paths)):
        message = (
            f"its pods in the role {quoted(min(uncut))} lack the muster.dev/subgroup-size that "
            "others have. Put it on all of them, or on their PodGroup."
        )
        return tree._replace(problem=Cause(Reason.INVALID, message))
    return tree


def _roles_outside(gang: Gang, spec: GangSpec, paths: Iterable[Path]) -> set[str]:
    """The needed roles whose pods could not know that their gang is a tree."""
    needed = {role for role, least in spec.role_minimums or () if least}
    return needed & {role for _, role in gang.members.roles} - {path[0] for path in paths if path}


def _of_jobs(jobs: list[Job]) -> Quorum | None:
    """Each of several Jobs is a group, so that one's spare pods never stand in for another's."""
    sizes = {job.key.partition("/")[2]: job.attainable for job in jobs}
    groups = {name: Group(size) for name, size in sizes.items()} if len(jobs) > 1 else {}
    return Quorum(Group(sum(sizes.values()), groups), by_owner=bool(groups)) if jobs else None


def _as_stated(spec: GangSpec, jobs: list[Job]) -> Quorum | None:
    if (minimum := spec.min_member) is None:
        return None
    # Pods for indexes that have failed for good will never come, so nothing may wait for them.
    if jobs and (lost := sum(job.concurrency - job.attainable for job in jobs)):
        possible = max(minimum, sum(job.concurrency for job in jobs)) - lost
        minimum = min(minimum, max(possible, 1))
    return _with_roles(minimum, spec.role_minimums or ())


@lru_cache(maxsize=1024)
def _with_roles(minimum: int, roles: tuple[tuple[str, int], ...]) -> Quorum:
    return Quorum.of(minimum, dict(roles))


def _successes(
    gang: Gang, group: PodGroup | None, jobs: list[Job], minimum: int, *, by_jobs: bool
) -> dict[Success, int]:
    """The succeeded members that belong to the present run."""
    members = gang.members
    if not members.successes:
        return {}
    known, present = members.successes.counts(), members.successes.present
    by_run: Counter[str] = Counter()
    for success, count in known.items():
        by_run[success.run] += count
    job_uids = {job.uid for job in jobs}
    own_jobs_only = by_jobs or (bool(jobs) and all(job.cron_job for job in jobs))
    owners = {owner.uid if owner else "" for stage, owner in members.owners if stage in LIVE}

    def counted(success: Success) -> int:
        if own_jobs_only:
            return known[success] * (success.owner_uid in job_uids)
        of_group = group is not None and bool(success.run)
        if of_group and group and success.run != group.uid:
            return 0
        if members.bound:
            same_run = of_group or gang.record is None or success.run in ("", gang.record.run)
            return known[success] * same_run
        # With no member bound, new pods continue a run only if it was left undone by their owner.
        if success.owner_uid in owners and by_run[success.run] < minimum:
            return known[success]
        return present[success] * (of_group or success.owner_uid in owners - {""})

    return {success: count for success in known if (count := counted(success))}


def _count_successes(
    gang: Gang,
    quorum: Quorum,
    successes: Mapping[Success, int],
    jobs: Sequence[Job],
    *,
    by_jobs: bool,
) -> Counter[Path]:
    """A Job's status remembers the successes of pods that have been collected."""
    if quorum.by_subgroup:  # But not which sub-groups they were in.
        return tally(each.path for each in Counter(successes).elements())
    groups = {job.uid: job.key.partition("/")[2] for job in jobs if by_jobs}
    counts: Counter[Path] = Counter()
    unseen = Counter({job.uid: job.succeeded for job in jobs})
    for success, count in successes.items():
        counts[(groups.get(success.owner_uid, success.role),)] += count
        unseen[success.owner_uid] -= count
    for uid, count in (+unseen).items():
        roles = (pod.role for pod in gang.members.all.values() if pod.owner_uid == uid)
        counts[(groups.get(uid) or next(roles, ""),)] += count
    counts[()] = counts.total()
    return counts


def _matching(gang: Gang, spec: GangSpec, quorum: Quorum, counted: int) -> int:
    """How many members a new plan need not supply, under Koordinator's match policies."""
    policy = spec.match_policy
    if policy is None or isinstance(gang.health, HalfBound):
        return counted
    if policy is MatchPolicy.ONCE_SATISFIED:
        return quorum.root.min_pods if gang.started else counted
    return len(gang.members.bound) if policy is MatchPolicy.WAITING_AND_RUNNING else 0
