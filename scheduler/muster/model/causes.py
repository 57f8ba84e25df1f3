"""Why a pod waits."""

from enum import StrEnum

from msgspec import Struct


class Reason(StrEnum):
    """The reason of a waiting pod's PodScheduled condition."""

    # Autoscalers buy nodes for this one, so it is used only where more nodes would help.
    UNSCHEDULABLE = "Unschedulable"
    WAITING_FOR_MEMBERS = "WaitingForMembers"
    WAITING_FOR_POD_GROUP = "WaitingForPodGroup"
    WAITING_FOR_VOLUMES = "WaitingForVolumes"
    WAITING_FOR_DEVICES = "WaitingForDevices"
    WAITING_FOR_NODE = "WaitingForNode"
    WAITING_FOR_AUTOSCALER = "WaitingForAutoscaler"  # Its gang's nodes are asked for as a whole.
    WAITING_FOR_QUEUE = "WaitingForQueue"
    WAITING_FOR_QUOTA = "WaitingForQuota"
    WAITING_FOR_VICTIMS = "WaitingForVictims"
    WAITING_FOR_MAINTENANCE = "WaitingForMaintenance"
    TIMED_OUT = "TimedOut"
    INVALID = "InvalidSpec"
    UNSUPPORTED = "Unsupported"
    REFUSED = "Refused"
    ERROR = "SchedulerError"


class Cause(Struct, frozen=True):
    """A reason and a message. A pod's condition is rewritten only when `key` changes."""

    reason: Reason
    message: str
    topic: str = ""  # The message without its figures. Leave it empty if there are none.

    @property
    def key(self) -> tuple[Reason, str]:
        return self.reason, self.topic or self.message
