"""Asks the API server whether Muster's account may do all that the service does."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import anyio

from muster.cli.doctor.findings import Finding, Status
from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.reading import ForbiddenError, Reader
from muster.kube.schedulers import Schedulers
from muster.kube.wire import gpu_hours, tenant_status, usage
from muster.kube.wire.publication import CONFIG_MAP
from muster.kube.wire.queues import read_queue
from muster.model.errors import InputError, listed
from muster.model.wire import PartialObject, Wire

_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_CHART = "app.kubernetes.io/name=muster,app.kubernetes.io/component=scheduler"
_WRITES = {
    "": {
        "nodes": "patch",
        "pods": "get delete",
        "pods/binding": "create",
        "pods/status": "patch",
        "events": "create",
    },
    "batch": {"jobs": "patch"},
}


class Right(NamedTuple):
    verb: str
    group: str
    resource: str
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        resource, slash, part = self.resource.partition("/")
        kind = f"{resource}{self.group and '.'}{self.group}{slash}{part}"
        return f"{self.verb} {kind} {self.name}".rstrip()


class _Account(NamedTuple):
    user: str
    groups: tuple[str, ...]
    namespace: str
    lease: str
    leader_elect: bool = True
    config: object = None  # As published.


class _Objects(Wire, frozen=True):
    items: list[PartialObject]


class _Verdict(Wire, frozen=True):
    allowed: bool


class _Review(Wire, frozen=True):
    status: _Verdict


async def check_rights(
    reader: Reader, schedulers: Schedulers, home: str | None
) -> AsyncIterator[Finding]:
    accounts = await _accounts(reader, schedulers, home)
    if not accounts:
        yield Finding(Status.UNKNOWN, "Nothing that you may read says which account Muster uses.")
    for account in accounts:
        try:
            watched = kinds.watched(Framework(Config.parse(account.config or {})))
        except InputError as error:
            watched = kinds.watched(Framework(Config()))
            message = (
                f"The rights that the plugins of {account.user} need were not checked: {error}."
            )
            yield Finding(Status.UNKNOWN, message)
        served = [kind for kind in watched if not kind.custom or await reader.serves(kind)]
        needed = [*_to_use(kind for kind in served if not kind.optional), *_to_run(account)]
        if missing := await _refused(reader, account, needed):
            yield Finding(Status.FAILED, f"{account.user} may not {listed(missing)}.", missing)
        else:
            yield Finding(Status.OK, f"{account.user} has every right that Muster needs.")
        wanted = list(_to_use(kind for kind in served if kind.optional and not kind.owns_pods))
        store = account.namespace, gpu_hours.config_map_of(account.lease)
        wanted += (Right(verb, "", "configmaps", *store) for verb in ("get", "create", "patch"))
        if missing := await _refused(reader, account, wanted):
            message = f"{account.user} may not {listed(missing)}, so Muster goes without that."
            yield Finding(Status.WARNING, message, missing)
        wanted = list(_to_use(kind for kind in served if kind.owns_pods))
        if missing := await _refused(reader, account, wanted):
            message = (
                f"{account.user} may not {listed(missing)}, so jobs of those kinds wait. The Helm "
                "value gangsFromOwners grants the rights for the built-in kinds."
            )
            yield Finding(Status.FAILED, message, missing)
        verbs = ("get", "list", "create", "patch")
        wanted = [Right(verb, "", "configmaps", name=tenant_status.CONFIG_MAP) for verb in verbs]
        if missing := await _refused(reader, account, wanted):
            message = (
                f"{account.user} may not {', '.join(missing)} in all namespaces, so `muster "
                "explain` cannot tell a tenant who evicted its work. Upgrade the chart."
            )
            yield Finding(Status.WARNING, message, missing)
        if missing := await _refused(reader, account, await _to_ask_for_nodes(reader)):
            message = (
                f"{account.user} may not {listed(missing)}, which a Queue's spec.provisioning "
                "needs. Set the Helm value provisioningRequests."
            )
            yield Finding(Status.WARNING, message, missing)


async def _accounts(reader: Reader, schedulers: Schedulers, home: str | None) -> list[_Account]:
    """Includes the chart's ServiceAccounts, since a Muster that lacks rights never publishes."""
    accounts = {}
    with suppress(ForbiddenError):
        path = f"/api/v1{f'/namespaces/{home}' if home else ''}/serviceaccounts"
        found = await reader.fetch(path, _Objects, "list serviceaccounts", labelSelector=_CHART)
        for each in found.items if found else ():
            namespace, name = each.metadata.namespace, each.metadata.name
            all_accounts = "system:serviceaccounts"
            groups = (all_accounts, f"{all_accounts}:{namespace}", "system:authenticated")
            user = f"system:serviceaccount:{namespace}:{name}"
            accounts[namespace, name] = _Account(user, groups, namespace, name)
    for scheduler in schedulers.current:
        if (published := scheduler.published).user:
            where = scheduler.namespace, scheduler.name
            accounts[where] = _Account(
                published.user, published.groups, *where, published.leader_elect, published.config
            )
    return list(accounts.values())


def _to_use(watched: Iterable[kinds.Kind]) -> Iterator[Right]:
    for kind in watched:
        for right in ("list", "watch", *kind.rights):
            verb, *subresource = right.split()
            yield Right(verb, kind.group, "/".join((kind.plural, *subresource)))


async def _to_ask_for_nodes(reader: Reader) -> list[Right]:
    with suppress(ForbiddenError):
        if any(each.provisioning for each in await reader.objects(kinds.QUEUE, read_queue)):
            templates = (Right(verb, "", "podtemplates") for verb in ("create", "delete"))
            return [*_to_use([kinds.PROVISIONING_REQUEST]), *templates]
    return []


def _to_run(account: _Account) -> Iterator[Right]:
    for group, resources in _WRITES.items():
        for resource, verbs in resources.items():
            yield from (Right(verb, group, resource) for verb in verbs.split())
    home, lease = account.namespace, account.lease
    history = usage.config_map_of(lease)
    for name, verbs in ((history, "get create patch"), (CONFIG_MAP, "create patch")):
        yield from (Right(verb, "", "configmaps", home, name) for verb in verbs.split())
    if account.leader_elect:
        for verb, name in (("create", ""), ("get", lease), ("update", lease)):
            yield Right(verb, "coordination.k8s.io", "leases", home, name)


async def _refused(reader: Reader, account: _Account, rights: list[Right]) -> list[str]:
    answers: dict[Right, bool | InputError] = {}

    async def review(right: Right) -> None:
        resource, _, part = right.resource.partition("/")
        asked = right._asdict() | {"resource": resource, "subresource": part}
        spec = {"user": account.user, "groups": account.groups, "resourceAttributes": asked}
        try:
            what = "create subjectaccessreviews"
            answer = await reader.fetch(_REVIEWS, _Review, what, {"spec": spec})
            answers[right] = answer is not None and answer.status.allowed
        except InputError as error:
            answers[right] = error

    async with anyio.create_task_group() as tasks:
        for right in rights:
            tasks.start_soon(review, right)
    for answer in answers.values():
        if isinstance(answer, InputError):
            raise answer
    return [str(right) for right in rights if not answers[right]]
