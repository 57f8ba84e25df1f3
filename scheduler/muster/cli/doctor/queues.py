"""The checks of Queues: likely mistakes in them, and ways round their limits."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from muster.cli.doctor.devices import DeviceState
from muster.cli.doctor.findings import Finding, Status
from muster.kube import kinds
from muster.kube.reading import Reader
from muster.kube.schedulers import Schedulers
from muster.kube.wire.queues import read_queue
from muster.model.catalog import KindAccess
from muster.model.errors import InputError, counted, listed
from muster.model.pods import Pod
from muster.model.queue_warnings import queue_warnings
from muster.model.queues import ANY_NAMESPACE, DEFAULT_QUEUE, QueueTree
from muster.model.resources import CLAIMED, is_gpu
from muster.model.scheduler_names import MUSTER


async def check_queues(
    reader: Reader, pods: list[Pod] | InputError, schedulers: Schedulers, devices: DeviceState
) -> AsyncIterator[Finding]:
    queues = {each.key: each for each in await reader.objects(kinds.QUEUE, read_queue)}
    if not queues:
        yield Finding(Status.OK, "There are no Queues, so there is no limit to keep.")
        return
    tree = QueueTree(queues)
    findings = [*_unusable(tree), *_open_to_all(tree)]
    if isinstance(pods, list):
        findings += _foreign_pods(list(map(devices.views.amended, pods)), schedulers)
    for finding in findings:
        yield finding
    # Without the devices that claims use, a sound guarantee would look too large.
    if error := devices.unread_nodes or (devices.unread_devices if devices.views.pods else None):
        raise error
    nodes = [row.node for row in devices.views.rows]
    by_text: dict[str, list[str]] = defaultdict(list)
    # Whether Muster may use that API is for the check of its rights to say.
    kind = kinds.PROVISIONING_REQUEST
    access = {str(kind): KindAccess(str(kind), await reader.serves(kind))}
    for name, warnings in sorted(queue_warnings(tree, nodes, access).items()):
        for text in warnings:
            by_text[text].append(name)
    for text, names in by_text.items():
        yield Finding(Status.WARNING, f"{listed(names)}: {text}", names)
    if isinstance(pods, InputError):
        raise pods
    if not (findings or by_text):
        yield Finding(Status.OK, f"Nothing is amiss in {counted(len(queues), 'Queue')}.")


def _unusable(tree: QueueTree) -> Iterator[Finding]:
    for name in sorted(tree.queues):
        if problem := tree.problem(name):
            yield Finding(Status.WARNING, problem, [name])


def _open_to_all(tree: QueueTree) -> Iterator[Finding]:
    """An open queue is a way round every limit but its own and its ancestors'."""
    usable = {name: each for name, each in sorted(tree.queues.items()) if tree.path(name)}
    limited = {name for name, each in usable.items() if each.limit}
    escapes = {
        name: limited.difference(above.key for above in tree.path(name))
        for name, each in usable.items()
        if name != DEFAULT_QUEUE and (not each.namespaces or ANY_NAMESPACE in each.namespaces)
    }
    if names := [name for name in escapes if escapes[name]]:
        limits = listed(sorted(set[str]().union(*escapes.values())))
        message = (
            f"Open to every namespace: {listed(names)}. A pod that names such a queue gets round "
            f"the limit of {limits}. List each queue's namespaces in spec.namespaces."
        )
        yield Finding(Status.WARNING, message, names)


def _foreign_pods(pods: list[Pod], schedulers: Schedulers) -> Iterator[Finding]:
    """If no Muster has published its names, the default one and the pods' records tell them."""
    ours = schedulers.names or {MUSTER, *(pod.scheduler_name for pod in pods if pod.placement)}
    foreign = [pod for pod in pods if pod.scheduler_name not in ours and not pod.finished]
    if names := [
        str(pod)
        for pod in foreign
        if any(is_gpu(name.removesuffix(CLAIMED)) for name in pod.requests)
    ]:
        message = (
            f"Other schedulers' pods ask for GPUs: {listed(names)}. They are in no queue, so no "
            "limit holds them and no guarantee can reclaim from them."
        )
        yield Finding(Status.WARNING, message, names)
