"""What Muster writes on a pod with its Binding, and reads back after a restart."""

from hashlib import blake2b

import msgspec

from muster.model.queues import DEFAULT_QUEUE

CARDS = "muster.dev/gpu"
PLACEMENT = "muster.dev/placement"
TRACE_ID = "muster.dev/trace-id"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"

VERSION = 1


class Placement(msgspec.Struct, frozen=True, omit_defaults=True):
    """The record in `muster.dev/placement`. Later versions may add fields, but change none."""

    plan: str
    epoch: int  # Of the Lease under which the pod was bound.
    at: int  # When the run's first plan was committed, in Unix seconds.
    version: int = msgspec.field(name="v")
    run: str = ""
    quorum: int = 1
    queue: str = DEFAULT_QUEUE
    priority: int | None = None  # Its gang's, where that is not the pod's own.
    until: int | None = None  # When it has promised to end.
    backfill: bool = False  # It was let into room set aside for another gang, on that promise.
    # Set only by a plan that starts a gang: the fingerprints of the next few pods of its quorum,
    # taken as a ring. If only a part of the ring is bound, some bound pod names an unbound one,
    # and the record stays small however large the gang is.
    peers: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Placement | None":
        """A record that cannot be read proves nothing, so it counts as absent."""
        try:
            return _DECODER.decode(text)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            return None

    def dump(self) -> str:
        return msgspec.json.encode(self).decode()


_DECODER = msgspec.json.Decoder(Placement)


def fingerprint(uid: str) -> str:
    return blake2b(uid.encode(), digest_size=6).hexdigest()
