"""The checks of `muster doctor`. A check that cannot be made says why, and the others go on."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator

import msgspec

from muster.cli.doctor.agent_pods import check_agent_pods, check_drivers
from muster.cli.doctor.autoscalers import check_autoscalers
from muster.cli.doctor.devices import check_devices, read_device_state
from muster.cli.doctor.findings import Check, Finding, Report, Status
from muster.cli.doctor.gpu_operator import check_gpu_operator
from muster.cli.doctor.maintenance import check_maintenance
from muster.cli.doctor.owners import check_owners
from muster.cli.doctor.queues import check_queues
from muster.cli.doctor.rights import check_rights
from muster.cli.doctor.topologies import check_topologies
from muster.cli.doctor.volcano import check_volcano
from muster.cli.fragile_work import fragile_work
from muster.cli.scheduler_name import OTHER, scheduler_name_problem, seen_by_scheduler
from muster.framework import Framework
from muster.framework.config import Config
from muster.framework.policies import FAIR_SHARE, policy_warnings
from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader, checked_namespace
from muster.kube.schedulers import Schedulers, find_schedulers
from muster.kube.wire.inventory import INVENTORY
from muster.kube.wire.nodes import read_node
from muster.model.errors import InputError, counted, listed, quoted
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.scheduler_names import MUSTER
from muster.model.wire import Metadata, Raw, Wire
from muster.simulator.cluster_copy import is_unbound

# A running scheduler has bound a pod, or given it a condition, within this time.
_PATIENCE_SECONDS = 60


class _Object(Wire, frozen=True):
    metadata: Metadata


async def examine(reader: Reader, namespace: str | None, home: str | None) -> Report:
    schedulers = await find_schedulers(reader, home)
    try:
        pods: list[Pod] | InputError = await _pods(reader, namespace)
    except ForbiddenError as error:
        pods = error
    seen = pods if isinstance(pods, list) else []
    try:
        nodes: list[tuple[Node, bool]] | InputError = await reader.objects(kinds.NODE, _read_node)
    except InputError as error:
        nodes = error
    plain = [node for node, _ in nodes] if isinstance(nodes, list) else nodes
    sliced = [node for node in plain if node.cards] if isinstance(plain, list) else []
    devices = await read_device_state(reader, plain, seen)
    checks = {
        "leader": _leaders(schedulers),
        "config": _configs(reader, schedulers),
        "crds": _definitions(reader, seen),
        "owners": check_owners(seen, schedulers),
        "topology": check_topologies(reader),
        "maintenance": check_maintenance(plain if isinstance(plain, list) else [], schedulers),
        "rbac": check_rights(reader, schedulers, home),
        "agents": _agents(nodes),
        "agent-pods": check_agent_pods(reader, sliced),
        "drivers": check_drivers(reader, sliced, seen),
        "gpu-operator": check_gpu_operator(reader, sliced),
        "autoscaler": check_autoscalers(reader, seen),
        "volcano": check_volcano(reader, seen, schedulers),
        "devices": check_devices(devices, list(filter(_is_pending, seen))),
        "queues": check_queues(reader, pods, schedulers, devices),
        "pods": _unserved_pods(pods, schedulers),
        "eviction": _evictions(reader, seen),
    }
    results = []
    for name, findings in checks.items():
        try:
            async for each in findings:
                results.append(Check(name, each.status, each.message, each.objects))
        except InputError as error:
            status = Status.UNKNOWN if isinstance(error, ForbiddenError) else Status.FAILED
            results.append(Check(name, status, f"Not checked: {error}.", []))
    return Report(all(each.status is not Status.FAILED for each in results), results)


async def _pods(reader: Reader, namespace: str | None) -> list[Pod]:
    if namespace:
        return await reader.pods(checked_namespace(namespace))
    try:
        return await reader.pods(EVERYWHERE)
    except ForbiddenError as error:
        pods = await reader.pods(reader.namespace)
        reader.gaps.append(f"{error}, so only those of {reader.namespace} were checked")
        return pods


async def _leaders(schedulers: Schedulers) -> AsyncIterator[Finding]:
    if schedulers.blind_spot:
        yield Finding(Status.UNKNOWN, f"Not checked: {schedulers.blind_spot}.")
    elif not schedulers.found and (
        absent := scheduler_name_problem(MUSTER, schedulers, answered=False)
    ):
        yield Finding(Status.FAILED, absent.message)
    any_runs = any(each.running for each in schedulers.found)
    for each in schedulers.current:
        names = ", ".join(each.published.scheduler_names)
        if each.running:
            status, state = Status.OK, f"answers to {names}"
        elif each.running is None:
            status, state = Status.UNKNOWN, "may or may not be running"
        else:
            status, state = Status.WARNING if any_runs else Status.FAILED, "is not running"
        yield Finding(status, f"Muster ({each}) {state}: {each.evidence}.", [str(each)])
    for name in sorted(schedulers.names):
        rivals = [str(each) for each in schedulers.answering_to(name) if each.running]
        if len(rivals) > 1:
            message = f"{listed(rivals)} all answer to {name}, and would overfill nodes."
            yield Finding(Status.FAILED, message, rivals)


async def _configs(reader: Reader, schedulers: Schedulers) -> AsyncIterator[Finding]:
    """Repeats what each scheduler has logged about its config."""
    for each in schedulers.current:
        if refusal := each.published.config_refusal:
            message = f"Muster ({each}) has refused its config, and uses the last good one"
            yield Finding(Status.FAILED, f"{message}: {refusal}", [str(each)])
        missing, has_queues = each.published.missing_policies, False
        try:
            if missing is None:
                missing = Framework(Config.parse(each.published.config)).missing_policies
            has_queues = FAIR_SHARE in missing and bool(await reader.events(kinds.QUEUE))
        except InputError as error:
            yield Finding(Status.UNKNOWN, f"Muster ({each}): not checked: {error}.", [str(each)])
        for warning in policy_warnings(missing or (), has_queues=has_queues):
            yield Finding(Status.WARNING, f"Muster ({each}): {warning}", [str(each)])


async def _definitions(reader: Reader, pods: list[Pod]) -> AsyncIterator[Finding]:
    served = [dialect for dialect, kind in kinds.POD_GROUPS.items() if await reader.serves(kind)]
    groups = f"PodGroups of {', '.join(served)}" if served else "no PodGroups"
    if await reader.serves(kinds.QUEUE):
        yield Finding(Status.OK, f"The cluster serves Queues, and {groups}.")
    else:
        message = "queues.muster.dev is not defined, so there is only the default queue."
        yield Finding(Status.WARNING, f"{message} The cluster serves {groups}.")
    for dialect, kind in kinds.POD_GROUPS.items():
        if dialect not in served and (
            stuck := [
                str(pod)
                for pod in filter(_is_pending, pods)
                if pod.membership and pod.membership.needs_pod_group
                if pod.membership.dialect is dialect
            ]
        ):
            message = f"PodGroups of {kind.api_version} are not defined, but are named by "
            yield Finding(Status.FAILED, f"{message}{listed(stuck)}.", stuck)


def _read_node(raw: Raw) -> tuple[Node, bool]:
    return read_node(raw), INVENTORY in msgspec.json.decode(raw, type=_Object).metadata.annotations


async def _agents(nodes: list[tuple[Node, bool]] | InputError) -> AsyncIterator[Finding]:
    if isinstance(nodes, InputError):
        raise nodes
    troubles: dict[tuple[Status, str], list[str]] = defaultdict(list)
    sliced = 0
    for node, has_agent in nodes:
        if cards := node.cards:
            sliced += 1
            if not has_agent:
                trouble = (
                    Status.FAILED if cards.problem else Status.WARNING,
                    "No agent has reported",
                )
            elif cards.problem:
                trouble = Status.FAILED, f"The agent serves no cards ({cards.problem})"
            elif not any(gpu.healthy for gpu in cards.gpus):
                trouble = Status.FAILED, "The agent has stopped, or has no healthy card,"
            elif not all(gpu.healthy and gpu.shareable for gpu in cards.gpus):
                trouble = Status.WARNING, "A card is unhealthy, or has no MPS daemon,"
            else:
                continue
            troubles[trouble].append(node.name)
    for (status, text), names in troubles.items():
        yield Finding(status, f"{text} on {listed(names)}.", names)
    if not sliced:
        yield Finding(Status.OK, "No node slices its GPUs, so no agent is needed.")
    elif not troubles:
        yield Finding(Status.OK, f"Agents serve every card of {counted(sliced, 'sliced node')}.")


async def _unserved_pods(
    pods: list[Pod] | InputError, schedulers: Schedulers
) -> AsyncIterator[Finding]:
    if isinstance(pods, InputError):
        raise pods
    answered = {pod.scheduler_name for pod in pods if seen_by_scheduler(pod)}
    pending: dict[str, list[Pod]] = defaultdict(list)
    for pod in filter(_is_pending, pods):
        pending[pod.scheduler_name].append(pod)
    fine, overdue = True, time.time() - _PATIENCE_SECONDS
    for name, waiting in sorted(pending.items()):
        name_problem = scheduler_name_problem(name, schedulers, answered=name in answered)
        silent = [pod for pod in waiting if not pod.unscheduled]
        if name_problem and not (name_problem.reason == OTHER and name in answered):
            status, message = Status.FAILED, name_problem.message
        elif waiting := [pod for pod in silent if pod.created < overdue]:
            status = Status.WARNING
            message = f"The scheduler {quoted(name)} has said nothing of them for over a minute."
        elif silent and not any(each.running for each in schedulers.answering_to(name)):
            if not schedulers.blind_spot and not schedulers.answering_to(name):
                continue  # Another scheduler, which has been seen to work.
            status, waiting = Status.UNKNOWN, silent
            message = f"You may not see whether the scheduler {quoted(name)} runs."
        else:
            continue
        fine, names = False, [str(pod) for pod in waiting]
        yield Finding(status, f"Pending: {listed(names)}. {message}", names)
    if fine:
        yield Finding(Status.OK, "No pending pod names a scheduler that nobody runs.")


async def _evictions(reader: Reader, pods: list[Pod]) -> AsyncIterator[Finding]:
    for outcome, fragile in (await fragile_work(reader, pods)).items():
        names = sorted(map(str, fragile))
        yield Finding(Status.WARNING, f"Borrowing: {listed(names)}. If evicted, {outcome}", names)


def _is_pending(pod: Pod) -> bool:
    return is_unbound(pod) and not pod.gated
