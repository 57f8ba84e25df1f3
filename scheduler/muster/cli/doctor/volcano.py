"""Finds where Muster and what is left of a Volcano install get in each other's way."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from muster.cli.doctor.findings import Finding, Status
from muster.cli.doctor.objects import list_all
from muster.cli.doctor.owners import job_of
from muster.kube.discovery import CRDS_PATH
from muster.kube.reading import Reader
from muster.kube.schedulers import Schedulers
from muster.model.errors import listed
from muster.model.pods import Pod
from muster.model.wire import Metadata, Wire

_DEFINITION = "podgroups.scheduling.volcano.sh"
# The description in the chart's copy, which has no other mark of its origin.
_CHART_DESCRIPTION = "A group of pods that start together or not at all."


class _Status(Wire, frozen=True):
    ready_replicas: int = 0


class _Deployment(Wire, frozen=True):
    metadata: Metadata
    status: _Status = _Status()


async def check_volcano(
    reader: Reader, pods: list[Pod], schedulers: Schedulers
) -> AsyncIterator[Finding]:
    if await reader.fetch("/apis/batch.volcano.sh/v1alpha1", dict[str, Any], "discover") is None:
        return
    ours = (pod for pod in pods if pod.scheduler_name in schedulers.names and not pod.finished)
    patched = (pod for pod in ours if pod.membership and not pod.names_gang)
    jobs = Counter(pod.job_key for pod in patched if not job_of(pod))
    if single := sorted(job for job, count in jobs.items() if job and count > 1):
        message = (
            f"Only Volcano's controller groups the pods of {listed(single)}, and Muster may bind "
            "a pod before it does. For a gang, put muster.dev/pod-group on the template."
        )
        yield Finding(Status.WARNING, message, single)

    definition = await reader.fetch(f"{CRDS_PATH}/{_DEFINITION}", dict[str, Any], "get CRDs")
    if _CHART_DESCRIPTION in str(definition and definition.get("spec")):
        message = (
            f"Volcano is installed, but {_DEFINITION} is Muster's copy. "
            "Apply Volcano's own, or upgrade Volcano's chart with --take-ownership."
        )
        yield Finding(Status.WARNING, message, [_DEFINITION])

    if any(each.running for each in schedulers.answering_to("volcano")):
        for each in await list_all(reader, "apps/v1", "deployments", _Deployment):
            name, app = each.metadata.key, each.metadata.labels.get("app")
            if app == "volcano-scheduler" and each.status.ready_replicas:
                message = f"Muster and {name} both answer to volcano, and would overfill nodes."
                yield Finding(Status.FAILED, f"{message} Scale that Deployment to 0.", [name])
