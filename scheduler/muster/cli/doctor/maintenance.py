"""Lists the maintenance windows that are not over, and finds those that cannot be meant."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator

from muster.cli.doctor.findings import Finding, Status
from muster.kube.schedulers import Schedulers
from muster.model.errors import listed
from muster.model.maintenance import describe
from muster.model.nodes import Node, Window


async def check_maintenance(nodes: list[Node], schedulers: Schedulers) -> AsyncIterator[Finding]:
    covered: dict[Window, list[str]] = defaultdict(list)
    for node in nodes:
        for window in node.windows:
            covered[window].append(node.name)
    for each in schedulers.current if nodes else ():
        for window, selector in each.maintenance.windows.items():
            covered[window] = [node.name for node in nodes if selector.matches(node.labels)]
    for window, names in sorted(covered.items()):
        if window.problem:
            message = f"No work is placed on {listed(names)}, as {window.problem}."
            yield Finding(Status.WARNING, message, names)
        elif time.time() < window.end:
            message = f"The {describe(window)} covers {listed(names) or 'no node'}."
            yield Finding(Status.OK if names else Status.WARNING, message, names)
