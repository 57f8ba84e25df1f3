"""Suggests `--gangs-from-owners` where the pods of operators' jobs start singly."""

from collections.abc import AsyncIterator
from functools import cache

from muster.cli.doctor.findings import Finding, Status
from muster.framework import Framework, OwnerKind
from muster.framework.config import Config
from muster.kube.schedulers import Schedulers
from muster.model.errors import listed
from muster.model.pods import Pod


async def check_owners(pods: list[Pod], schedulers: Schedulers) -> AsyncIterator[Finding]:
    """Says nothing where the flag is on, or would change nothing."""
    for scheduler in filter(lambda each: not each.gangs_from_owners, schedulers.current):
        names = scheduler.published.scheduler_names
        single = (p for p in pods if p.scheduler_name in names and not (p.names_gang or p.finished))
        if jobs := sorted({job for pod in single if (job := job_of(pod))}):
            message = (
                f"The pods of {listed(jobs)} start one by one. To start them as gangs, run Muster "
                f"({scheduler}) with --gangs-from-owners, which is the Helm value gangsFromOwners."
            )
            yield Finding(Status.WARNING, message, jobs)


@cache
def _kinds() -> list[OwnerKind]:
    return [k for k in Framework(Config().with_gangs_from_owners()).owner_kinds if k.makes_gangs]


def job_of(pod: Pod) -> str:
    """The operator's job that `--gangs-from-owners` would make the pod's gang, or else empty."""
    for owner in pod.owners[:1]:
        for kind in _kinds():
            if owner.kind == kind.name:
                return f"{kind.name} {pod.namespace}/{owner.name}"
            if owner.kind == kind.through and kind.label in pod.labels:
                return f"{kind.name} {pod.namespace}/{pod.labels[kind.label]}"
    return ""
