"""`muster run`: puts the parts together, and takes them down in order when told to stop."""

import os
import secrets
import signal
import socket
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import msgspec
import structlog

from muster.framework import Framework
from muster.framework.config import Config
from muster.kube import kinds
from muster.kube.client import Client, KubeError
from muster.kube.credentials import load_credentials
from muster.kube.lease import Lease
from muster.kube.wire.publication import VERSION, Publication
from muster.logs import configure_logging
from muster.model.errors import InputError
from muster.runtime import garbage, informers, reporter, workers
from muster.runtime.actor import Actor
from muster.runtime.election import Election
from muster.runtime.journal import Journal
from muster.runtime.metrics import Metrics
from muster.runtime.outbox import Outbox
from muster.runtime.publisher import Publisher
from muster.runtime.queue_status import QueueStatusWriter
from muster.runtime.routes import Address, Routes, serving
from muster.runtime.steps import Steps
from muster.runtime.traces.tracer import Tracer, open_tracer
from muster.runtime.usage_store import UsageStore
from muster.state.state import State

log = structlog.get_logger()

# With the release of the Lease and the last traces, a stop takes at most ten seconds.
_BIND_DRAIN_SECONDS = 4.0
_STATUS_DRAIN_SECONDS = 1.0
_BOOKKEEPERS = 3  # The writers of Queue status, the usage history and the published config.


class Settings(msgspec.Struct, frozen=True):
    kubeconfig: Path | None
    scheduler_names: list[str]
    listen: Address
    probe_listen: Address | None
    leader_elect: bool


def run(settings: Settings, config: Config, framework: Framework) -> None:
    configure_logging()
    garbage.collect_seldom()
    # After each system call the event loop waits this long for the thread that encodes traces.
    sys.setswitchinterval(0.0005)
    with open_tracer() as tracer:
        anyio.run(_serve, settings, config, framework, tracer, backend_options={"use_uvloop": True})


async def _serve(settings: Settings, config: Config, framework: Framework, tracer: Tracer) -> None:
    watched = kinds.watched(framework)
    credentials = await load_credentials(settings.kubeconfig)
    async with AsyncExitStack() as stack:
        # Separate pools, so that neither a renewal nor a watch ever queues behind binds.
        sizes = (
            informers.connections(watched),
            workers.WORKERS + reporter.WRITERS + _BOOKKEEPERS,
            2,
        )
        watch_client, write_client, lease_client = [
            await stack.enter_async_context(Client(credentials, connections=size)) for size in sizes
        ]
        await _check_access(lease_client, credentials.server)

        state = State(framework, settings.scheduler_names)
        outbox = Outbox(state.books.pods)
        metrics = Metrics(state)
        journal = Journal(tracer, metrics, framework.stopwatch)
        steps = Steps(state, write_client)
        actor = Actor(state, outbox, journal, steps)
        sources = informers.Informers(watch_client, actor.submit, watched)
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        name = _lease_name(settings)
        lease = Lease(lease_client, credentials.namespace, name, identity)
        usage = UsageStore(actor, write_client, credentials.namespace, f"{name}-usage")
        record = Publication(
            VERSION,
            tuple(settings.scheduler_names),
            msgspec.to_builtins(config),
            identity,
            settings.leader_elect,
        )
        publisher = Publisher(write_client, credentials.namespace, name, record)
        election = Election(
            lease if settings.leader_elect else None, identity, actor, sources, usage, publisher
        )
        write_client.fence(election.may_write)
        pool = workers.Workers(actor, outbox, journal, write_client, steps, election.may_write)
        lane = reporter.Reporter(state, outbox, write_client, sources.served, election.may_write)
        queues = QueueStatusWriter(state, write_client, sources.queues, election.may_write)

        signals = stack.enter_context(anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT))
        routes = Routes(state, election, metrics, tracer, sources)
        await stack.enter_async_context(serving(settings.listen, routes.everything()))
        if settings.probe_listen:
            await stack.enter_async_context(serving(settings.probe_listen, routes.probes()))

        log.info("started", server=credentials.server, scheduler_names=settings.scheduler_names)
        async with anyio.create_task_group() as tasks:
            for part in (actor, sources, steps, election, pool, lane, queues, metrics.lag):
                tasks.start_soon(part.run)
            tasks.start_soon(garbage.sweep)
            tasks.start_soon(usage.run, election.may_write)
            tasks.start_soon(publisher.run, lambda: state.leading and election.may_write())
            log.info("stopping", signal=(await anext(signals)).name)
            async with anyio.create_task_group() as stopping:
                stopping.start_soon(_drain, pool, outbox)
                with anyio.move_on_after(_BIND_DRAIN_SECONDS):
                    await usage.save(election.may_write)
            tasks.cancel_scope.cancel()
        await publisher.sign_off()
    log.info("stopped")


class _Versions(msgspec.Struct):
    versions: list[str]


async def _check_access(client: Client, server: str) -> None:
    try:
        msgspec.json.decode(await client.request("GET", "/api", timeout_seconds=10), type=_Versions)
    except KubeError as error:
        raise InputError(f"cannot use the API server: {error}") from error
    except ValueError as error:
        raise InputError(f"{server} answers, but not as a Kubernetes API server") from error


def _lease_name(settings: Settings) -> str:
    """Replicas that answer to the same names compete for one Lease."""
    names = settings.scheduler_names
    default = "muster" if "muster" in names else f"muster-{min(names)}"
    return os.environ.get("MUSTER_LEASE_NAME") or default


async def _drain(pool: workers.Workers, outbox: Outbox) -> None:
    """Finish the binds that are under way, so that a stop leaves no gang half-bound."""
    pool.planning = False
    with anyio.move_on_after(_BIND_DRAIN_SECONDS):
        while outbox.binding:  # noqa: ASYNC110
            await anyio.sleep(0.05)
    with anyio.move_on_after(_STATUS_DRAIN_SECONDS):
        while outbox.binding or outbox.next_due is not None:  # noqa: ASYNC110
            await anyio.sleep(0.05)
