"""How big a gang must be, and who counts toward that.

Live bound members count, and so do succeeded members of the same run. Failed and terminating
pods never do. A run is one PodGroup, or one Job where the size comes from the Job. For a gang
that has neither, it lasts while any member lives, and goes on with new pods of the same owner.
"""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from muster.model.catalog import Job
from muster.model.gangs import DEFAULT_WAIT_SECONDS, Dialect, GangSpec, MatchPolicy, PodGroup
from muster.state.books import Books
from muster.state.gang import Gang
from muster.state.members import Stage, Success


class Standing(Struct, frozen=True):
    spec: GangSpec
    minimum: int | None = None  # None until something gives the size.
    pod_group: PodGroup | None = None
    run: str = ""
    counted: int = 0
    needed: int = 0  # How many more must be placed at once,
    roles_needed: Mapping[str, int] = {}  # and how many of them in each role.

    @property
    def quorate(self) -> bool:
        return self.minimum is not None and self.counted >= self.minimum and not self.roles_needed

    @property
    def wait_seconds(self) -> float:
        return self.spec.wait_seconds or DEFAULT_WAIT_SECONDS


def standing_of(books: Books, gang: Gang) -> Standing:
    if gang.key.dialect is Dialect.NONE:
        lead = gang.members.lead
        return Standing(lead.settings if lead else GangSpec(), minimum=1, needed=1)
    members, group = gang.members, books.gangs.pod_group_of(gang)
    spec = group.spec.over(members.spec) if group else members.spec
    job = None if group or spec.min_member is not None else _owning_job(books, gang)
    minimum = job.concurrency if job else spec.min_member
    if minimum is None or (group is None and members.needing_pod_group):
        return Standing(spec, pod_group=group)

    successes = _successes(gang, group, job, minimum) if members.has_successes else Counter()
    # The Job remembers successes whose pods have been collected.
    counted = len(members.bound) + max(successes.total(), job.succeeded if job else 0)
    roles_needed = {}
    for role, least in spec.role_minimums or ():
        done = sum(count for success, count in successes.items() if success.role == role)
        if (missing := least - done - members.roles.get((Stage.BOUND, role), 0)) > 0:
            roles_needed[role] = missing

    if source := group or job:
        run = source.uid
    else:
        run = gang.record.run if gang.record else next((each.run for each in successes), "")
    needed = minimum - _matching(gang, spec.match_policy, counted, minimum)
    return Standing(spec, minimum, group, run, counted, max(needed, 0), roles_needed)


def job_key(gang: Gang) -> str | None:
    """The Job that would give this gang its size: the owner of the pods that are to start."""
    pod = next(iter(gang.members.pending.values()), None) or gang.members.lead
    if gang.key.dialect is Dialect.MUSTER and pod and pod.owners and pod.owners[0].kind == "Job":
        return f"{pod.namespace}/{pod.owners[0].name}"
    return None


def _owning_job(books: Books, gang: Gang) -> Job | None:
    job = books.catalog.of(Job).get(job_key(gang) or "")
    lead = gang.members.lead
    # A Job of the same name may have replaced the owner.
    if job and (job.uid in gang.members.pending_owners or (lead and job.uid == lead.owner_uid)):
        return job
    return None


def _successes(
    gang: Gang, group: PodGroup | None, job: Job | None, minimum: int
) -> Counter[Success]:
    successes = gang.members.successes
    by_run: Counter[str] = Counter()
    for success, count in successes.items():
        by_run[success.run] += count

    def counts(success: Success) -> bool:
        if job:
            return success.owner_uid == job.uid
        if group and success.run:
            return success.run == group.uid
        if gang.members.bound:
            return gang.record is None or success.run in ("", gang.record.run)
        # Pods with no owner cannot show that they belong together, except by a run left undone.
        undone = by_run[success.run] < minimum
        return success.owner_uid in gang.members.pending_owners and bool(
            success.owner_uid or undone
        )

    return Counter({success: count for success, count in successes.items() if counts(success)})


def _matching(gang: Gang, policy: MatchPolicy | None, counted: int, minimum: int) -> int:
    """How many members a new plan need not supply."""
    if policy is None or gang.conduct.stranded_by:
        return counted
    if policy is MatchPolicy.ONCE_SATISFIED:
        return minimum if gang.conduct.started else counted
    return len(gang.members.bound) if policy is MatchPolicy.WAITING_AND_RUNNING else 0
