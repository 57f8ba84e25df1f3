"""Finds borrowing work that one eviction would fail, for `doctor` and `explain` to warn of."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from muster.cli.devices import read_devices
from muster.cli.standby import settle_with
from muster.framework import Framework
from muster.framework.accounts import Accounts, Charge, Credit
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, Reader, kind_named
from muster.model.catalog import Job
from muster.model.guarantees import is_within
from muster.model.pods import Pod
from muster.model.queues import Queue
from muster.state.events import PodUpdated, entries_in
from muster.state.state import State
from muster.state.views import Views

_REPLACING_KINDS = {"ReplicaSet", "ReplicationController", "StatefulSet", "RayCluster"}
_POLICY = "Add a podFailurePolicy that ignores DisruptionTarget"
_UNOWNED = "no controller would create the pod again. Run it as a Job."
_MANAGED = f"the Job fails, as Muster cannot suspend what another controller runs. {_POLICY}."
_IN_PART = f"the Job may lose only some of its pods, and then fails. {_POLICY}."
_OTHER = "its {} may count the deleted pods as failures. Give it a restart policy that does not."


async def fragile_work(reader: Reader, pods: list[Pod]) -> dict[str, list[Pod]]:
    """By what an eviction would do. Who borrows is judged by these pods alone."""
    running = [pod for pod in pods if pod.placement and not (pod.finished or pod.terminating)]
    queues = await reader.events(kinds.QUEUE) if running else []
    if not any(each.guarantee or each.takes_fair_share for each in entries_in(queues, Queue)):
        return {}
    namespaces = {pod.namespace for pod in running if pod.job_key}
    where = min(namespaces) if len(namespaces) == 1 else EVERYWHERE
    jobs = await reader.events(kind_named("Job"), where) if namespaces else []
    others = await reader.permitted_events([kinds.NODE, *kinds.POD_GROUPS.values()])
    framework = Framework(Config())
    if any(pod.shape.device_claims for pod in running):
        framework, devices, _ = await read_devices(reader, reader.namespace)
        others += devices

    state = State(framework, {pod.scheduler_name for pod in running})
    views = settle_with(state, (*queues, *jobs, *others, *map(PodUpdated, running)), time.time())
    return _by_outcome(views, _borrowing(views))


def _borrowing(views: Views) -> Iterable[Pod]:
    accounts = views.accounts
    for queue in sorted({pod.queue for pod in views.pods.values()}):
        for charge in accounts.charges(queue).values():
            if not (charge.pod.protected or charge.pod.immune) and _borrows(accounts, charge):
                yield charge.pod


def _borrows(accounts: Accounts, charge: Charge) -> bool:
    """Whether the pod would not fit back within a guarantee, as a queue that reclaims sees it."""
    queue = charge.pod.queue
    # Not `accounts.is_within`: that is for new work, which a spent budget leaves no guarantee.
    without = [Credit(queue, charge.cost, 1), *accounts.without_over_budget()]
    beyond = accounts.beyond(accounts.levels.of(queue)[0], charge.cost, without)
    if is_within(beyond) and charge.pod.uid not in accounts.over_budget:
        return False
    others = (each for name, each in accounts.tree.queues.items() if name != queue)
    return any(each.guarantee or each.takes_fair_share for each in others)


def _by_outcome(views: Views, pods: Iterable[Pod]) -> dict[str, list[Pod]]:
    in_job = Counter(pod.owner_uid for pod in views.pods.values())
    in_gang = Counter((pod.owner_uid, pod.gang_key) for pod in views.pods.values())
    found: dict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        job = views.catalog.of(Job).get(pod.job_key)
        if job and job.uid == pod.owner_uid:
            status = views.status(gang) if (gang := views.gang_of(pod)) else None
            alone = status is None or status.counted > (status.minimum or status.counted)
            lost = 1 if alone else in_gang[job.uid, pod.gang_key]
            if lost > job.spare_failures and not (job.suspendable and lost == in_job[job.uid]):
                found[_IN_PART if job.suspendable else _MANAGED].append(pod)
        elif not pod.owners:
            found[_UNOWNED].append(pod)
        elif (kind := pod.owners[0].kind) not in _REPLACING_KINDS:
            found[_OTHER.format(kind if kind.isalnum() else "owner")].append(pod)
    return found
