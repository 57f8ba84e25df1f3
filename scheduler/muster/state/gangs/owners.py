"""Owns which pods are in a gang because of their owners, and makes up each such gang's PodGroup.

The PodGroup's UID names the gang, the owner and the attempt, and rides on each Binding as its run.
So bound pods stay one gang when their owner has gone, cannot be read, or has begun another run.
Pending pods whose gang cannot be told wait in a gang that only says why.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, TypeVar

from msgspec import structs

from muster.framework import Catalog, Framework
from muster.model import limits
from muster.model.catalog import Entry, Job
from muster.model.causes import Cause, Reason
from muster.model.gangs import Dialect, GangKey, GangSpec, Membership, PodGroup, lacks_gang
from muster.model.owners import OWNED_RUN, Member, OwnerObject, owner_key, record_of
from muster.model.placements import fingerprint
from muster.model.pods import Pod
from muster.model.ranks import leads
from muster.model.resources import add_to
from muster.state.gangs import owned_gangs
from muster.state.gangs.cache import GangCache
from muster.state.gangs.owner_chains import Chain, OwnerChains

T = TypeVar("T")

_NO_ROLE = Member("")
_STATED = attrgetter("labels", "owners", "settings")


@dataclass(eq=False, slots=True)
class _Run:
    identity: Hashable
    group: PodGroup
    sample: Pod | None  # The member that its kind is asked about. None if there is no owner to ask.
    pods: int = 0
    stand_ins: int = 0


class _Known(NamedTuple):
    stated: Pod  # Without anything that comes from its owners.
    settings: GangSpec  # Those that it was given.
    keys: tuple[str, ...]  # The `owner_key` of each object that it depends on.
    run: _Run | None
    membership: Membership | None = None  # In that run.


class OwnerIndex:
    def __init__(self, framework: Framework, catalog: Catalog, gangs: GangCache) -> None:
        self.enabled = framework.gangs_from_owners
        self.chains = OwnerChains(catalog, framework.owner_kinds)
        self.outdated: dict[_Run, None] = {}
        self._gangs = gangs
        self._known: dict[str, _Known] = {}  # By the pod's UID.
        self._runs: dict[Hashable, _Run] = {}
        self._crowded_out: dict[_Run, None] = {}  # By the limit on stand-ins.
        self._stand_ins: Counter[str] = Counter()  # By namespace.
        # These three are by `owner_key`.
        self._dependents: dict[str, dict[str, None]] = {}  # The UIDs of pods.
        self._jobs: dict[str, dict[str, Job]] = {}
        self._leaders: dict[str, Pod] = {}
        self._followers: list[Pod] = []

    def put(self, uid: str, pod: Pod | None) -> Pod | None:
        """Returns a pod of ours with what its owners mean for it. With None, forgets one."""
        old = self._known.get(uid)
        new = None
        if pod:
            pod = _as_stated(pod, old)
            if old and old.run and old.run.sample and _keeps_its_place(pod, old.stated, old.run):
                self._known[uid] = _Known(pod, old.settings, old.keys, old.run, old.membership)
                self._note_member(old.run, pod)
                return _as_member(pod, old.membership, old.settings)
            chain = self.chains.of_pod(pod)
            if chain or old or pod.problem or record_of(pod):
                pod, new = self._read(pod, chain, old)
        if new or old:
            self._replace(uid, old, new)
        return pod

    def as_stated(self, pod: Pod) -> Pod:
        return _as_stated(pod, self._known.get(pod.uid))

    def put_object(self, key: str, old: Entry | None, new: Entry | None) -> list[Pod]:
        """Returns the pods that must be read again, once the `outdated` gangs have been."""
        if _terms(old) == _terms(new):
            return []
        self._outdate(key)
        return self._pods_below(key)

    def put_job(self, key: str, old: Job | None, new: Job | None) -> list[Pod] | None:
        """Returns the pods that it concerns, if a Job's place in a chain has changed."""
        namespace, _, name = key.partition("/")
        for job in (old, new):
            if job and job.parent and self.chains.knows(job.parent):
                parent = owner_key(namespace, job.parent.kind, job.parent.name)
                _put(self._jobs, parent, job.uid, job if job is new else None)
                if _spent(old) != _spent(new):
                    self._outdate(parent)
        if old and new and (old.uid, old.parent) == (new.uid, new.parent):
            return None
        pods = self._pods_below(owner_key(namespace, "Job", name))
        return pods if pods or (new and new.parent and self.chains.knows(new.parent)) else None

    def pods_without_owner(self) -> list[Pod]:
        """Those whose owners might be missing only because their kind cannot be read."""
        return [each.stated for each in self._known.values() if not (each.run and each.run.sample)]

    def note_scheduling_group(self, key: GangKey) -> None:
        """One of Kubernetes' own gangs has come or gone, which takes a role out of its owner's."""
        for run in self._runs.values():
            at_home = run.sample if run.group.key.namespace == key.namespace else None
            chain = self.chains.of_pod(at_home) if at_home else None
            if chain and chain.owners and owned_gangs.names_pod_group(chain.owners[0], key):
                self.outdated[run] = None

    def take_followers(self) -> list[Pod]:
        """The pods that came before their leader, and must be read again."""
        followers, self._followers = self._followers, []
        return followers

    def take_outdated(self) -> Iterator[PodGroup]:
        while self.outdated:
            run = self.outdated.popitem()[0]
            self._build(run)
            yield run.group

    def _read(self, pod: Pod, chain: Chain | None, old: _Known | None) -> tuple[Pod, _Known | None]:
        keys, cause, member = (chain.keys, chain.cause, None) if chain else ((), None, None)
        owners = chain.owners if chain else ()
        alone = pod.settings.min_member == 1 or any(o.settings.min_member == 1 for o in owners)
        if pod.names_gang or alone:
            return _without_gang(pod, chain, alone=alone)
        if owners and not cause:
            answer = owned_gangs.member_of(owners[0], pod, self._gangs)
            cause, member = (answer, None) if isinstance(answer, Cause) else (None, answer)
        record, run = record_of(pod), None
        if member:
            name = "-".join(filter(None, (owners[0].name, member.gang)))
            uid = f"{OWNED_RUN}{name}/{owners[0].uid}/{member.run}"
            if member.leader and self._sees_all_of(owners[0]):
                keys = (*keys, owner_key(pod.namespace, "Pod", member.leader))
                if attempt := self._attempt(pod, member.leader, keys[-1], old):
                    uid = f"{uid}/{attempt}"
                else:
                    message = f"its leader {member.leader} is missing, or belongs to a later run."
                    cause = Cause(Reason.WAITING_FOR_MEMBERS, message)
            if not cause and (record is None or record.run == uid):
                run = self._run((pod.namespace, uid), pod, name, uid, None)
        if run is None:
            member = _NO_ROLE
            if record:
                name = record.run.split("/")[1][: limits.NAME_LENGTH.most]
                spec = GangSpec(min_member=record.quorum or 1)
                run = self._run((pod.namespace, record.run, None), pod, name, record.run, spec)
            elif chain and cause and not pod.node:
                identity = pod.namespace, chain.name, cause
                run = self._run(identity, pod, chain.name, "", GangSpec(problem=cause))
            else:
                return _without_gang(pod, chain, alone=False)
        assert member is not None
        settings = _valid(pod.settings)
        membership = owned_gangs.membership(run.group.key, member, settings)
        return _as_member(pod, membership, settings), _Known(pod, settings, keys, run, membership)

    def _sees_all_of(self, owner: OwnerObject) -> bool:
        return all(owned_gangs.joins(owner, role, self._gangs) for role in owner.pod_sets)

    def _attempt(self, pod: Pod, leader_name: str, key: str, old: _Known | None) -> str:
        """Stands for the pod that was this one's leader when it was created. Empty if unknown."""
        if pod.name == leader_name:
            known, self._leaders[key] = self._leaders.get(key), pod
            if not (known and known.uid == pod.uid):
                self._followers += (each for each in self._pods_below(key) if each.name != pod.name)
            return fingerprint(pod.uid)
        if record := record_of(pod):
            return record.run.rpartition("/")[2]
        if old and old.run and old.run.sample and key in old.keys:
            return old.run.group.uid.rpartition("/")[2]
        leader = self._leaders.get(key)
        return fingerprint(leader.uid) if leader and leader.created <= pod.created else ""

    def _run(
        self, identity: Hashable, pod: Pod, name: str, uid: str, spec: GangSpec | None
    ) -> _Run:
        """Without a `spec`, the pod's owner gives one."""
        if run := self._runs.get(identity):
            self._note_member(run, pod)
            return run
        same_name = self._gangs.with_same_name(pod.namespace, name)
        taken = {gang.key.run for gang in same_name if gang.pod_group and gang.is_owned}
        numbers = itertools.count(-1, -1) if spec else itertools.count()
        key = GangKey(
            pod.namespace, name, Dialect.OWNER, next(n for n in numbers if n not in taken)
        )
        group = PodGroup(key, uid, "", pod.created, spec or GangSpec())
        run = self._runs[identity] = _Run(identity, group, None if spec else pod)
        self._build(run)
        self._gangs.put_pod_group(key, run.group)
        return run

    def _note_member(self, run: _Run, pod: Pod) -> None:
        """A kind may go by the quorum that its gang started with, which only a bound pod tells."""
        if run.sample and not record_of(run.sample) and (record := record_of(pod)):
            run.sample = pod
            if record.quorum != run.group.spec.min_member:
                self.outdated[run] = None

    def _build(self, run: _Run) -> None:
        chain = self.chains.of_pod(run.sample) if run.sample else None
        if not (run.sample and chain and chain.owners) or chain.cause:
            return  # Its pods are about to leave it.
        owner, namespace = chain.owners[0], run.group.key.namespace
        run.group = owned_gangs.pod_group(
            structs.replace(run.group, later_stages={}),
            chain,
            run.sample,
            self._jobs.get(owner.key, {}).values(),
            self._gangs,
            limits.STAND_INS.most - self._stand_ins[namespace] + run.stand_ins,
        )
        self._count_stand_ins(run, sum(map(len, run.group.later_stages.values())))
        if run.group.spec.problem is owned_gangs.TOO_MANY_STAND_INS:
            self._crowded_out[run] = None

    def _count_stand_ins(self, run: _Run, count: int) -> None:
        self._crowded_out.pop(run, None)
        add_to(self._stand_ins, {run.group.key.namespace: count - run.stand_ins}, 1)
        if count < run.stand_ins:
            self.outdated |= self._crowded_out
        run.stand_ins = count

    def _replace(self, uid: str, old: _Known | None, new: _Known | None) -> None:
        if new:
            self._known[uid] = new
        else:
            del self._known[uid]
        before, after = old.keys if old else (), new.keys if new else ()
        if before != after:
            for key in {*before} - {*after}:
                _put(self._dependents, key, uid, None)
                if (leader := self._leaders.get(key)) and leader.uid == uid:
                    del self._leaders[key]
            for key in after:
                self._dependents.setdefault(key, {})[uid] = None
        if new and new.run:
            new.run.pods += 1
        if old and (run := old.run):
            run.pods -= 1
            if not run.pods:
                del self._runs[run.identity]
                self._count_stand_ins(run, 0)
                self.outdated.pop(run, None)
                self._gangs.put_pod_group(run.group.key, None)
            elif run.sample and run.sample.uid == uid and not (new and new.run is run):
                run.sample = self._other_member(run, uid) or run.sample

    def _other_member(self, run: _Run, uid: str) -> Pod | None:
        """A sample that has gone may have taken its Job along, and so its way to the owner."""
        members = self._gangs[run.group.key].members
        others = itertools.chain(reversed(members.bound), reversed(members.all))
        return next((self._known[each].stated for each in others if each != uid), None)

    def _pods_below(self, key: str) -> list[Pod]:
        return [self._known[uid].stated for uid in self._dependents.get(key, ())]

    def _outdate(self, key: str) -> None:
        runs = (self._known[uid].run for uid in self._dependents.get(key, ()))
        self.outdated |= {run: None for run in runs if run and run.sample}


def _as_stated(pod: Pod, known: _Known | None) -> Pod:
    """The state also puts a pod again that it has had from `put`."""
    stated = known.stated if known else pod
    if pod.membership and pod.membership.dialect is Dialect.OWNER:
        member = stated.membership if known else None
    elif known and pod.settings is known.settings is not stated.settings:
        member = stated.membership
    else:
        return pod
    return structs.replace(pod, membership=member, settings=stated.settings, problem=stated.problem)


def _keeps_its_place(pod: Pod, old: Pod, run: _Run) -> bool:
    """Whether it is a new version of a member, as most are, with nothing new for its kind to read.

    The same version is put again when its owners have changed.
    """
    if pod.resource_version == old.resource_version or pod.names_gang:
        return False
    as_bound = pod.placement and pod.placement.run == run.group.uid
    same_keys = as_bound if pod.node else pod.annotations == old.annotations
    return bool(same_keys) and _STATED(pod) == _STATED(old)


def _as_member(pod: Pod, membership: Membership | None, settings: GangSpec) -> Pod:
    return structs.replace(
        pod,
        membership=membership,
        settings=settings,
        problem=None if pod.problem == pod.settings.problem else pod.problem,
        leads=leads(pod.labels, pod.annotations),
    )


def _without_gang(pod: Pod, chain: Chain | None, *, alone: bool) -> tuple[Pod, _Known | None]:
    """A pod that stands alone or names a gang. Its owners supply what it does not state."""
    settings, problem, member = pod.settings, pod.problem, pod.membership
    if alone and lacks_gang(settings) and not settings.gang_group:
        settings, problem = _valid(settings), None if problem == settings.problem else problem
    if chain and (its := chain.settings) != GangSpec():
        base = GangSpec(queue=its.queue, max_runtime=its.max_runtime, preemptible=its.preemptible)
        if member:
            required, preferred = its.required_topology, its.preferred_topology
            base = structs.replace(base, required_topology=required, preferred_topology=preferred)
            member = structs.replace(member, spec=member.spec.over(base))
        settings = settings.over(base)
    if chain is None and settings is pod.settings:
        return pod, None
    given = structs.replace(pod, membership=member, settings=settings, problem=problem)
    return given, _Known(pod, settings, chain.keys if chain else (), None)


def _valid(settings: GangSpec) -> GangSpec:
    return structs.replace(settings, problem=None) if lacks_gang(settings) else settings


def _terms(owner: Entry | None) -> object:
    if not isinstance(owner, OwnerObject):
        return None
    return owner.uid, owner.parent, owner.layout, owner.settings, owner.problem


def _spent(job: Job | None) -> tuple[bool, int]:
    """What lowers the number of pods that a Job may yet run."""
    return (job.complete, job.concurrency - job.attainable) if job else (False, 0)


def _put(tables: dict[str, dict[str, T]], key: str, inner: str, value: T | None) -> None:
    if value is not None:
        tables.setdefault(key, {})[inner] = value
    elif key in tables:
        tables[key].pop(inner, None)
        if not tables[key]:
            del tables[key]
