"""The section of `muster-status` that lists a namespace's waiting work.

It names nothing of another namespace, so it has each reason, but not the message with it.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta

from muster.kube.wire.tenant_status import CONFIG_MAP
from muster.model.errors import InputError
from muster.model.limits import LISTED_BYTES, LISTED_WORKLOADS
from muster.model.wire import Versioned, Wire, read_versioned

SECTION = "pending"
VERSION = 1
LATEST_TIME = 2**37  # In the year 6325.

# A tenant can write any value, and these bounds keep each one printable.
_Text: TypeAlias = Annotated[str, Meta(max_length=1024)]
_Count: TypeAlias = Annotated[int, Meta(ge=0)]
_Time: TypeAlias = Annotated[int, Meta(ge=0, le=LATEST_TIME)]


class Waiting(Wire, frozen=True, omit_defaults=True):
    kind: _Text  # Gang, Pod, PodGroup, Job, or the kind of an owner.
    name: _Text
    uid: _Text  # A gang has that of one waiting member.
    queue: _Text
    reason: _Text
    since: _Time
    pods: _Count
    gpus: Annotated[float, Meta(ge=0)] = 0.0
    position: _Count | None = None
    length: _Count = 0
    expected_start: _Time | None = None

    def start_after(self, now: float) -> int | None:
        """A start that has passed was wrong, as when a pod has overrun its declared end."""
        return self.expected_start if (self.expected_start or 0) > now else None


class PendingList(Versioned, frozen=True):
    at: _Time  # When the figures were worked out. They stand until they are written again.
    scheduler_names: tuple[str, ...]
    total: _Count  # More than there are `waiting`, if the list was cut.
    waiting: list[Waiting]


def front_of(waiting: Sequence[Waiting]) -> list[Waiting]:
    """As many as may be listed, from the front of each queue."""
    front = sorted(waiting, key=lambda each: (each.position is None, each.position))
    kept, size = [], 0
    for each in front[: LISTED_WORKLOADS.most]:
        if (size := size + len(msgspec.json.encode(each)) + 1) > LISTED_BYTES.most:
            break
        kept.append(each)
    return kept


def read_lists(namespace: str, texts: Iterable[str], notes: list[str]) -> list[PendingList]:
    """Adds a note for each list that is damaged, or was cut."""
    lists = []
    for text in texts:
        try:
            lists.append(found := read_versioned(text, PendingList, VERSION))
        except InputError as error:
            notes.append(f"the list in {namespace}/{CONFIG_MAP} cannot be read: {error}")
            continue
        if found.total > len(found.waiting):
            notes.append(
                f"Muster lists only the first {len(found.waiting):,} of the {found.total:,} "
                f"workloads that wait in {namespace}"
            )
    return lists
