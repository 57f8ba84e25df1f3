"""What Muster writes on a pod with its Binding, and reads back after a restart."""

from hashlib import blake2b

import msgspec

CARDS = "muster.dev/gpu"
PLACEMENT = "muster.dev/placement"
TRACE_ID = "muster.dev/trace-id"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"

_VERSION = 1


class Placement(msgspec.Struct, frozen=True, omit_defaults=True):
    """The record in `muster.dev/placement`. Later versions may add fields, but change none."""

    version: int = msgspec.field(name="v")
    plan: str
    epoch: int  # Of the Lease under which the pod was bound.
    at: int  # When the run's first plan was committed, in Unix seconds.
    run: str = ""
    quorum: int = 1
    # Set only by a plan that starts a gang: the fingerprints of the next few pods of its quorum,
    # taken as a ring. If only a part of the ring is bound, some bound pod names an unbound one,
    # and the record stays small however large the gang is.
    peers: tuple[str, ...] = ()

    @classmethod
    def new(
        cls, *, plan: str, epoch: int, at: float, run: str, quorum: int, peers: tuple[str, ...]
    ) -> "Placement":
        return cls(_VERSION, plan, epoch, int(at), run, quorum, peers)

    @classmethod
    def parse(cls, text: str) -> "Placement | None":
        """A record that cannot be read proves nothing, so it counts as absent."""
        try:
            return _DECODER.decode(text)
        except (msgspec.MsgspecError, UnicodeError):
            return None

    def dump(self) -> str:
        return msgspec.json.encode(self).decode()


_DECODER = msgspec.json.Decoder(Placement)


def fingerprint(uid: str) -> str:
    return blake2b(uid.encode(), digest_size=6).hexdigest()
