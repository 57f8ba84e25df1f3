"""Runs the checks of `muster doctor`. One that cannot be made says why, and the others go on."""

from muster.cli.doctor.agent_pods import check_agent_pods, check_drivers
from muster.cli.doctor.autoscalers import check_autoscalers
from muster.cli.doctor.definitions import check_definitions
from muster.cli.doctor.devices import check_devices, read_device_state
from muster.cli.doctor.findings import Check, Report, Status
from muster.cli.doctor.gpu_operator import check_gpu_operator
from muster.cli.doctor.inventories import NodeReport, check_inventories, read_node_report
from muster.cli.doctor.maintenance import check_maintenance
from muster.cli.doctor.owners import check_owners
from muster.cli.doctor.pods import check_borrowers, check_pending_pods, is_pending
from muster.cli.doctor.queues import check_queues
from muster.cli.doctor.rights import check_rights
from muster.cli.doctor.schedulers import check_configs, check_leaders
from muster.cli.doctor.topologies import check_topologies
from muster.cli.doctor.volcano import check_volcano
from muster.kube import kinds
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader, checked_namespace
from muster.kube.schedulers import find_schedulers
from muster.model.errors import InputError
from muster.model.pods import Pod


async def examine(reader: Reader, namespace: str | None, home: str | None) -> Report:
    schedulers = await find_schedulers(reader, home)
    try:
        pods: list[Pod] | InputError = await _pods(reader, namespace)
    except ForbiddenError as error:
        pods = error
    seen = pods if isinstance(pods, list) else []
    try:
        nodes: list[NodeReport] | InputError = await reader.objects(kinds.NODE, read_node_report)
    except InputError as error:
        nodes = error
    plain = [node for node, _ in nodes] if isinstance(nodes, list) else nodes
    sliced = [node for node in plain if node.cards] if isinstance(plain, list) else []
    devices = await read_device_state(reader, plain, seen)
    checks = {
        "leader": check_leaders(schedulers),
        "config": check_configs(reader, schedulers),
        "crds": check_definitions(reader, seen),
        "owners": check_owners(seen, schedulers),
        "topology": check_topologies(reader),
        "maintenance": check_maintenance(plain if isinstance(plain, list) else [], schedulers),
        "rbac": check_rights(reader, schedulers, home),
        "agents": check_inventories(nodes),
        "agent-pods": check_agent_pods(reader, sliced),
        "drivers": check_drivers(reader, sliced, seen),
        "gpu-operator": check_gpu_operator(reader, sliced),
        "autoscaler": check_autoscalers(reader, seen),
        "volcano": check_volcano(reader, seen, schedulers),
        "devices": check_devices(devices, list(filter(is_pending, seen))),
        "queues": check_queues(reader, pods, schedulers, devices),
        "pods": check_pending_pods(pods, schedulers),
        "eviction": check_borrowers(reader, seen),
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
