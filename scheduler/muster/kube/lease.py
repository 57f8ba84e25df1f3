"""Leader election on a Lease.

No clock is compared with another machine's. A leader stops acting `renew_deadline_seconds` after
it sent its last good renewal; a standby waits the longer `duration_seconds` from when it last saw
the record change. The gap between the two lets the old leader's last writes land.
"""

import math
import random
import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import anyio
import msgspec
import structlog
from msgspec.structs import replace

from muster.kube.client import ApiError, Client, KubeError

log = structlog.get_logger()

# An epoch, and the version of the pods in which every bind up to the end of that term shows.
_HANDOVER = "muster.dev/handover"
_LOOKS_PER_RETRY = 4  # A look is only a read, and a released Lease lies idle until the next.


class _Spec(msgspec.Struct, frozen=True, rename="camel"):
    holder_identity: str | None = None
    lease_duration_seconds: int | None = None
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class _Record(msgspec.Struct, frozen=True, rename="camel"):
    # Sent back whole: its resourceVersion makes a write fail if someone else wrote first.
    metadata: dict[str, Any]
    spec: _Spec = _Spec()
    api_version: str = "coordination.k8s.io/v1"
    kind: str = "Lease"


class Lease:
    """One candidate's part in an election. Its `identity` must be unique to the process."""

    def __init__(
        self,
        client: Client,
        namespace: str,
        name: str,
        identity: str,
        *,
        duration_seconds: float = 15,
        renew_deadline_seconds: float = 10,
        retry_seconds: float = 2,
    ) -> None:
        self._client = client
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._name = name
        self._identity = identity
        self._duration_seconds = math.ceil(duration_seconds)
        self._renew_deadline_seconds = renew_deadline_seconds
        self._retry_seconds = retry_seconds
        self._log = log.bind(lease=f"{namespace}/{name}")
        self._seen: _Spec | None = None
        self._changed_at = -math.inf
        self._held_until = -math.inf
        self._ended_epoch: int | None = None  # Of our last term.
        self._handover = self._own_handover = ""

    @property
    def held(self) -> bool:
        """Whether we may act as leader at this instant. Any thread may ask."""
        return time.monotonic() < self._held_until

    @property
    def holder(self) -> str | None:
        """Who held the Lease when we last looked."""
        return self._seen.holder_identity or None if self._seen else None

    @property
    def epoch(self) -> int:
        """How many terms came before the present one."""
        return self._seen.lease_transitions if self._seen else 0

    def handed_over_to(self, epoch: int) -> str:
        """The version that the term just before this one left, or else ""."""
        ended, _, version = self._handover.partition(" ")
        return version if ended == str(epoch - 1) and version.isdecimal() else ""

    def hand_over(self, epoch: int, version: str) -> None:
        """Have `release` leave a version for the term after this one."""
        self._own_handover = f"{epoch} {version}"

    async def next_epoch_if_vacant(self) -> int | None:
        """The epoch of the next term, if nobody leads just now."""
        try:
            record = await self._read()
        except (KubeError, msgspec.DecodeError):
            return None  # `acquire` reports it.
        return None if self.holder else self.epoch + (record is not None)

    async def acquire(self) -> None:
        """Return once we lead."""
        while True:
            answered = await self._try_claim()
            if self.held:
                return
            pause = self._retry_seconds * random.uniform(0.75, 0.95)
            pause /= _LOOKS_PER_RETRY if answered else 1
            left = self._expires_at - time.monotonic()
            await anyio.sleep(left if 0 < left < pause else pause)

    async def keep(self) -> None:
        """Renew until we no longer lead."""
        epoch = self.epoch
        while self.held:
            deadline = self._held_until
            with anyio.move_on_after(deadline - time.monotonic()):
                await anyio.sleep(self._retry_seconds)
                if self.held:
                    await self._try_claim()
            # Even if a renewal has just come through: writes were dropped since the deadline,
            # and only a new term works out again what is to be done.
            if time.monotonic() >= deadline:
                break
        self._held_until, self._ended_epoch = -math.inf, epoch

    async def release(self) -> None:
        """Stop leading, and spare the standby its wait if the server can be told in time.

        Stop `acquire` or `keep` first. This works in a cancelled scope and raises nothing.
        """
        self._held_until, self._ended_epoch = -math.inf, self.epoch
        with anyio.move_on_after(self._retry_seconds, shield=True):
            try:
                while not await self._try_vacate():
                    self._log.debug("a late renewal crossed the release")
            except (KubeError, msgspec.DecodeError) as error:
                self._log.warning("cannot release the Lease", error=str(error))

    async def _try_claim(self) -> bool:
        """Returns False if a call failed."""
        try:
            record = await self._read()
            if self._may_claim():
                await self._claim(record)
            else:
                self._held_until = -math.inf
        except (KubeError, msgspec.DecodeError) as error:
            if not _lost_race(error):
                self._log.warning("cannot claim the Lease", error=str(error))
            return False
        return True

    def _may_claim(self) -> bool:
        if self._seen is None or self.holder == self._identity:
            return True
        if self.held:
            return False  # The Lease was taken from us: the term ends even if it is free again.
        return self.holder is None or time.monotonic() >= self._expires_at

    @property
    def _expires_at(self) -> float:
        stated = self._seen.lease_duration_seconds if self._seen else None
        return self._changed_at + (stated or self._duration_seconds)

    async def _claim(self, record: _Record | None) -> None:
        sent_at = time.monotonic()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        # To lead again is a new epoch, by which the binds of our last term can be told.
        if self._seen and self.holder == self._identity and self.epoch != self._ended_epoch:
            spec = self._seen
        else:
            transitions = self.epoch + 1 if self._seen else 0
            spec = _Spec(self._identity, acquire_time=now, lease_transitions=transitions)
        spec = replace(spec, renew_time=now, lease_duration_seconds=self._duration_seconds)
        if record is None:
            await self._call("POST", self._collection, _Record({"name": self._name}, spec))
        else:
            await self._write(record, spec)
        self._held_until = sent_at + self._renew_deadline_seconds

    async def _try_vacate(self) -> bool:
        record = await self._read()
        if record and self.holder == self._identity:
            vacant = replace(record.spec, holder_identity="", lease_duration_seconds=1)
            if self._own_handover:
                record.metadata.setdefault("annotations", {})[_HANDOVER] = self._own_handover
            try:
                await self._write(record, vacant)
            except ApiError as error:
                if _lost_race(error):
                    return False
                raise
        return True

    async def _read(self) -> _Record | None:
        try:
            return await self._call("GET", f"{self._collection}/{self._name}")
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        # The holder of a deleted Lease does not know yet, so we still wait its term out. It may
        # have renewed since our last look, so the deletion counts as a change.
        if self._seen and self._seen.renew_time:
            self._observe(replace(self._seen, renew_time=None))
        return None

    async def _write(self, record: _Record, spec: _Spec) -> None:
        await self._call("PUT", f"{self._collection}/{self._name}", replace(record, spec=spec))

    async def _call(self, method: str, path: str, body: _Record | None = None) -> _Record:
        # Short enough that one hung connection leaves time to renew on another.
        timeout = self._renew_deadline_seconds / 2
        answer = await self._client.request(method, path, body, timeout_seconds=timeout)
        record = msgspec.json.decode(answer, type=_Record)
        self._observe(record.spec)
        self._handover = record.metadata.get("annotations", {}).get(_HANDOVER, "")
        return record

    def _observe(self, spec: _Spec) -> None:
        if spec != self._seen:
            self._seen, self._changed_at = spec, time.monotonic()


def _lost_race(error: Exception) -> bool:
    return isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT
