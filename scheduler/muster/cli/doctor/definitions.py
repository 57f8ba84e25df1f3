"""Says which CRDs are served, and finds the pods that wait for one that is not."""

from collections.abc import AsyncIterator

from muster.cli.doctor.findings import Finding, Status
from muster.cli.doctor.pods import is_pending
from muster.kube import kinds
from muster.kube.reading import Reader
from muster.model.errors import listed
from muster.model.pods import Pod


async def check_definitions(reader: Reader, pods: list[Pod]) -> AsyncIterator[Finding]:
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
                for pod in filter(is_pending, pods)
                if pod.membership and pod.membership.needs_pod_group
                if pod.membership.dialect is dialect
            ]
        ):
            message = f"PodGroups of {kind.api_version} are not defined, but are named by "
            yield Finding(Status.FAILED, f"{message}{listed(stuck)}.", stuck)
