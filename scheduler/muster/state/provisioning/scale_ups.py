"""What one gang asks of the autoscaler, how far that has come, and what its pods are told."""

from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from muster.framework import Demand
from muster.model.causes import Cause, Reason
from muster.model.durations import doubled
from muster.model.kueue import is_kueue_pod
from muster.model.pods import Pod
from muster.model.provisioning import (
    CONSUMES,
    NAME_PREFIX,
    Outcome,
    ProvisioningClass,
    ProvisioningRequest,
    Purpose,
)
from muster.state.effects import RequestNodes
from muster.state.provisioning.pod_sets import MOST_POD_SETS, identity, pod_sets

_FIRST_PAUSE_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 1800.0
_MOST_OWNERS = 8

_UNDER_WAY = {
    Outcome.CREATED: "Muster has asked for its gang's nodes, and no autoscaler has accepted {} yet",
    Outcome.ACCEPTED: "The autoscaler is working on {} for its gang's nodes",
    Outcome.PROVISIONED: "The autoscaler has met {}, but its gang does not fit yet",
}
ENDINGS = {
    Outcome.FAILED: "has failed",
    Outcome.BOOKING_EXPIRED: "was met, but its booking expired before its gang fitted",
    Outcome.CAPACITY_REVOKED: "was met, but its nodes were taken back",
}


@dataclass(slots=True)
class ScaleUp:
    wanted: RequestNodes
    uids: frozenset[str]  # The pods that it is for.
    request: ProvisioningRequest | None = None
    due: float = 0.0  # When to make a request, unless one is under way by then.
    failures: int = 0
    failure: str = ""  # Why it pauses until `due`.
    forbidden: str = ""  # Why the last request could not be made, if no retry is likely to help.

    def is_met_by(self, request: ProvisioningRequest) -> bool:
        """Anyone may have copied the purpose, so the spec must agree too."""
        wanted, counts = self.wanted, tuple(each.count for each in self.wanted.pod_sets)
        stored = request.purpose and request.purpose.digest, request.provisioning, request.counts
        return stored == (wanted.purpose.digest, wanted.provisioning, counts)

    def fail(self, failure: str, now: float) -> None:
        pause = doubled(_FIRST_PAUSE_SECONDS, self.failures, _LONGEST_PAUSE_SECONDS)
        self.failure = f"{failure.rstrip('.')}. Muster asks again after {pause:.0f} s."
        self.due, self.failures = now + pause, self.failures + 1

    @property
    def note(self) -> Cause:
        """Only `Unschedulable` pods make an autoscaler buy nodes one by one."""
        request, reason = self.request, Reason.WAITING_FOR_AUTOSCALER
        if not self.wanted.pod_sets:
            why = f"its gang's pods are of more than {MOST_POD_SETS} kinds"
            return Cause(Reason.UNSCHEDULABLE, f"No ProvisioningRequest can be made: {why}.")
        if self.forbidden:
            return Cause(Reason.UNSCHEDULABLE, self.forbidden, topic="forbidden")
        if self.failure:
            return Cause(reason, self.failure)
        if request is None:
            return Cause(reason, "Muster is asking the autoscaler for its gang's nodes.")
        state = _UNDER_WAY[request.outcome].format(f"ProvisioningRequest {request.name}")
        return Cause(reason, with_remark(state, request), topic=f"{state} {request.reason}")


def with_remark(text: str, request: ProvisioningRequest) -> str:
    remark = ": ".join(filter(None, (request.reason, request.message)))
    return f"{text} ({remark})." if remark else f"{text}."


def scale_up_for(demand: Demand, provisioning: ProvisioningClass) -> ScaleUp | None:
    """None if the gang has its quorum, or if Muster cannot or must not ask for its nodes."""
    quorum, _ = demand.quorum.split(demand.pods)
    real = [pod for pod in quorum if not pod.expected]
    if not real or any(map(_is_provided_for, real)):
        return None
    # A PodTemplate has no claims for an autoscaler to read, so it would buy nodes without devices.
    if any(pod.shape.device_claims for pod in quorum):
        return None
    sets = pod_sets(quorum)
    parts = [msgspec.json.encode(provisioning, order="deterministic"), *map(identity, sets)]
    digest = blake2b(b"".join(parts), digest_size=12).hexdigest()
    purpose = Purpose(real[0].scheduler_name, demand.gang, digest)
    wanted = RequestNodes(purpose, provisioning, sets, tuple(real[:_MOST_OWNERS]))
    return ScaleUp(wanted, frozenset(pod.uid for pod in real))


def _is_provided_for(pod: Pod) -> bool:
    by_kueue = is_kueue_pod(pod.labels, pod.annotations)
    return by_kueue or not pod.annotations.get(CONSUMES, NAME_PREFIX).startswith(NAME_PREFIX)
