"""Switches a pod between the two meanings of its `spec.schedulingGroup`."""

from msgspec import structs

from muster.model.pods import Pod
from muster.model.ranks import leads


def under_policy(pod: Pod, *, basic: bool) -> Pod:
    stated = pod.scheduling_group
    assert stated is not None
    membership = stated.if_basic if basic else stated.gang
    settings = stated.settings_if_basic if basic else stated.gang.spec
    problem = None if pod.problem is pod.settings.problem else pod.problem
    return structs.replace(
        pod,
        membership=membership,
        settings=settings,
        leads=membership is not None and leads(pod.labels, pod.annotations),
        problem=problem or (None if membership else settings.problem),
    )
