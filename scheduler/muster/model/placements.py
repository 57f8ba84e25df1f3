"""What Muster writes on a pod with its Binding, and reads back after a restart."""

from hashlib import blake2b
from typing import Annotated

import msgspec

from muster.model.limits import GANG_SIZE, NAME_LENGTH
from muster.model.queues import DEFAULT_QUEUE

CARDS = "muster.dev/gpu"
PLACEMENT = "muster.dev/placement"
TRACE_ID = "muster.dev/trace-id"
# What tells each autoscaler to leave a pod where it is.
NO_SCALE_DOWN = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}

VERSION = 1


# Anyone who can create a pod may be able to write a record, so every number in one is bounded.
_Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
_Time = Annotated[int, msgspec.Meta(ge=-(2**40), le=2**40)]


class Placement(msgspec.Struct, frozen=True, omit_defaults=True):
    """The record in `muster.dev/placement`. Later versions may add fields, but change none."""

    plan: str
    epoch: _Int32  # Of the Lease under which the pod was bound.
    at: _Time  # When the run's first plan was committed, in Unix seconds.
    version: int = msgspec.field(name="v")
    run: str = ""
    quorum: Annotated[int, msgspec.Meta(ge=0, le=GANG_SIZE.most)] = 1
    queue: Annotated[str, msgspec.Meta(min_length=1, max_length=NAME_LENGTH.most)] = DEFAULT_QUEUE
    priority: _Int32 | None = None  # Its gang's, where that is not the pod's own.
    preemptible: bool | None = None  # Where it is absent, the pod's settings decide.
    until: _Time | None = None  # When the pod's declared run time ends.
    backfill: bool = False  # The pod was backfilled into another gang's reservation.
    # Set only by a plan that starts a gang: the fingerprints of the next few pods of its quorum,
    # taken as a ring. If only a part of the ring is bound, some bound pod names an unbound one,
    # and the record stays small however large the gang is.
    peers: tuple[str, ...] = ()
    # Set for a surge pod: how many protected pods its Deployment had. See `admission/surges.py`.
    surge: _Int32 = 0

    @classmethod
    def parse(cls, text: str) -> "Placement | None":
        """A record that cannot be read, or is out of range, proves nothing and counts as absent."""
        try:
            return _DECODER.decode(text)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            return None

    def dump(self) -> str:
        return msgspec.json.encode(self).decode()


_DECODER = msgspec.json.Decoder(Placement)


def fingerprint(uid: str) -> str:
    return blake2b(uid.encode(), digest_size=6).hexdigest()
