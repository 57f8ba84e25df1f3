"""Finds a cluster's Muster installations by their published records, and checks which run."""

import time
from datetime import datetime

import anyio
from msgspec import Struct

from muster.framework.config import Config
from muster.kube.reading import EVERYWHERE, ForbiddenError, Reader, checked_namespace
from muster.kube.wire.config_maps import ConfigMap
from muster.kube.wire.publication import (
    CONFIG_MAP,
    HEARTBEAT_SECONDS,
    Publication,
    read_publication,
)
from muster.model.errors import InputError
from muster.model.maintenance import Maintenance
from muster.model.wire import Wire, seconds_of

_RENEWAL_SECONDS = 4  # Twice the time between a leader's renewals.
_MAX_SKEW_SECONDS = 600
_POLL_SECONDS = 0.5


class _ConfigMaps(Wire, frozen=True):
    items: list[ConfigMap]


class _LeaseSpec(Wire, frozen=True):
    holder_identity: str | None = None
    renew_time: datetime | None = None


class _Lease(Wire, frozen=True):
    spec: _LeaseSpec = _LeaseSpec()


class Scheduler(Struct, frozen=True):
    """The replicas that share one Lease."""

    namespace: str
    name: str
    published: Publication
    running: bool | None  # None if the caller may not read the Lease.
    evidence: str  # Why `running` has its value, as a clause for a message.

    @property
    def gangs_from_owners(self) -> bool:
        try:
            return Config.parse(self.published.config).gangs_from_owners
        except InputError:
            return False

    @property
    def maintenance(self) -> Maintenance:
        """With no windows, if its config cannot be read here."""
        try:
            return Config.parse(self.published.config).read_maintenance()
        except InputError:
            return Config().read_maintenance()

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Schedulers(Struct, frozen=True):
    found: list[Scheduler]  # Running schedulers come first.
    blind_spot: str = ""  # Why `found` may be incomplete.

    @property
    def names(self) -> set[str]:
        return {name for each in self.found for name in each.published.scheduler_names}

    @property
    def current(self) -> list[Scheduler]:
        """Leaves out a stopped scheduler if running ones have taken over all of its names."""
        return [
            each
            for each in self.found
            if any(each in self.answering_to(name) for name in each.published.scheduler_names)
        ]

    def answering_to(self, name: str) -> list[Scheduler]:
        """The schedulers with this name. Stopped ones are left out unless all have stopped."""
        named = [each for each in self.found if name in each.published.scheduler_names]
        return [each for each in named if each.running is not False] or named


async def find_schedulers(
    reader: Reader, namespace: str | None, *, asks_leases: bool = True
) -> Schedulers:
    """To ask a Lease that looks old takes some seconds."""
    scope = f"/namespaces/{checked_namespace(namespace)}" if namespace else EVERYWHERE
    what = f"list the ConfigMap {CONFIG_MAP} in {namespace or 'all namespaces'}"
    try:
        listed = await reader.fetch(
            f"/api/v1{scope}/configmaps",
            _ConfigMaps,
            what,
            fieldSelector=f"metadata.name={CONFIG_MAP}",
        )
    except ForbiddenError as error:
        return Schedulers([], str(error))
    found, unreadable = [], []

    async def read_record(namespace: str, name: str, text: str) -> None:
        try:
            published = read_publication(text)
        except InputError as error:
            unreadable.append(f"what {namespace}/{name} has published cannot be read: {error}")
        else:
            liveness: tuple[bool | None, str] = None, "its Lease was not read"
            if asks_leases or not published.leader_elect:
                liveness = await _liveness(reader, namespace, name, published)
            found.append(Scheduler(namespace, name, published, *liveness))

    async with anyio.create_task_group() as tasks:
        for each in listed.items if listed else ():
            for name, text in each.data.items():
                tasks.start_soon(read_record, each.metadata.namespace, name, text)
    found.sort(key=lambda each: (not each.running, each.running is False, str(each)))
    return Schedulers(found, "; ".join(sorted(unreadable)))


async def _liveness(
    reader: Reader, namespace: str, name: str, published: Publication
) -> tuple[bool | None, str]:
    if published.leader_elect:
        try:
            return await _lease_liveness(reader, namespace, name)
        except InputError as error:
            return None, str(error)
    if published.renewed_at is None:
        return False, "it was stopped"
    if abs(age := time.time() - published.renewed_at) > 3 * HEARTBEAT_SECONDS:
        return False, f"its last sign of life was {age:.0f}s ago"
    return True, f"{published.identity} schedules without a Lease"


async def _lease_liveness(reader: Reader, namespace: str, name: str) -> tuple[bool, str]:
    """A Lease that looks old is watched for a renewal, since our clock may be the wrong one."""
    path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}"
    first = None
    deadline = time.monotonic() + _RENEWAL_SECONDS
    while True:
        lease = await reader.fetch(path, _Lease, f"get the Lease {namespace}/{name}")
        if lease is None or not lease.spec.holder_identity:
            return False, "no replica holds its Lease"
        spec, first = lease.spec, first or lease.spec
        age = time.time() - (seconds_of(spec.renew_time) or 0.0)
        if abs(age) < _RENEWAL_SECONDS or spec != first:
            return True, f"{spec.holder_identity} leads"
        if age > _MAX_SKEW_SECONDS or time.monotonic() > deadline:
            return False, f"{spec.holder_identity} has stopped renewing its Lease"
        await anyio.sleep(_POLL_SECONDS)
