"""Owns a gang's succeeded members. A success counts for its whole run, with or without its pod.

Kubernetes collects finished pods, so the successes are also stored in an annotation on a live
member. The key is outside `muster.dev/`, where an older release would take it for a bad setting.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Annotated, NamedTuple

import msgspec

from muster.model.limits import GANG_SIZE, SUBGROUP_DEPTH
from muster.model.placements import fingerprint
from muster.model.pods import Pod
from muster.model.subgroups import Path

ANNOTATION = "gang.muster.dev/succeeded"

_MOST_STORED = 5_000  # This keeps the annotation well within Kubernetes' 256 KiB.


class Success(NamedTuple):
    """What decides whether a succeeded member still counts, and for which group."""

    run: str
    owner_uid: str
    role: str
    path: Path = ()


class _Stored(msgspec.Struct, omit_defaults=True):
    run: str
    owner: str
    role: str
    pods: list[str]  # Fingerprints, so that no pod is counted twice.
    path: Annotated[Path, msgspec.Meta(max_length=SUBGROUP_DEPTH.most + 1)] = ()


class Successes:
    def __init__(self) -> None:
        self.present: Counter[Success] = Counter()  # Those whose pods still exist.
        self._known: dict[Success, set[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def counts(self) -> dict[Success, int]:
        return {success: len(pods) for success, pods in self._known.items()}

    def count(self, pod: Pod, step: int) -> None:
        """Add the pod of a succeeded member, or with a step of -1, take it away."""
        run, path = (
            pod.placement.run if pod.placement else "",
            pod.membership and pod.membership.path,
        )
        success = Success(run, pod.owner_uid, pod.role, path or ())
        self.present[success] += step
        if not self.present[success]:
            del self.present[success]
        known = self._known.setdefault(success, set())
        if len(known) < GANG_SIZE.most:
            known.add(fingerprint(pod.uid))

    def forget_collected(self) -> None:
        self._known = {each: pods for each, pods in self._known.items() if each in self.present}

    def dump(self, successes: Iterable[Success], most: int) -> str:
        stored, left = [], min(most, _MOST_STORED)
        for success in successes:
            if pods := list(islice(sorted(self._known[success]), left)):
                stored.append(_Stored(*success[:3], pods, success.path))
                left -= len(pods)
        return msgspec.json.encode(stored).decode()

    def load(self, text: str) -> None:
        """An annotation that cannot be read proves nothing, so it counts as absent."""
        try:
            stored = msgspec.json.decode(text, type=list[_Stored])
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            return
        for each in stored:
            success = Success(each.run, each.owner, each.role, each.path)
            known = self._known.setdefault(success, set())
            known.update(each.pods[: GANG_SIZE.most - len(known)])
