"""Names a gang's pod and its owner as OpenTelemetry's semantic conventions for Kubernetes do."""

from muster.model.limits import NAME_LENGTH
from muster.model.pods import Pod

_LONGEST_NAME = NAME_LENGTH.most  # The API server does not bound the text of an owner reference.
_KINDS = "Job", "ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController"
_KEYS = {kind: (f"k8s.{kind.lower()}.name", f"k8s.{kind.lower()}.uid") for kind in _KINDS}


def k8s_attributes(pod: Pod) -> dict[str, str]:
    """For a gang that this pod leads. Only a plain pod is named itself."""
    attributes = {} if pod.membership else {"k8s.pod.name": pod.name, "k8s.pod.uid": pod.uid}
    if pod.owners and (keys := _KEYS.get((owner := pod.owners[0]).kind)):
        attributes[keys[0]] = owner.name[:_LONGEST_NAME]
        attributes[keys[1]] = owner.uid[:_LONGEST_NAME]
        if deployment := pod.deployment:
            attributes["k8s.deployment.name"] = deployment[:_LONGEST_NAME]
    return attributes
