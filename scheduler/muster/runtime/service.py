"""`muster run`: puts the parts together, and takes them down in order when told to stop."""

import os
import secrets
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import anyio
import msgspec
import structlog

from muster.kube import kinds
from muster.kube.client import Client, KubeError
from muster.kube.credentials import Credentials, load_credentials
from muster.kube.lease import Lease
from muster.kube.wire.publication import VERSION, Publication
from muster.logs import configure_logging
from muster.model.errors import InputError
from muster.model.scheduler_names import MUSTER
from muster.runtime import (
    binder,
    evictor,
    garbage,
    informers,
    provisioner,
    status_writer,
    tenant_status,
)
from muster.runtime.actor import Actor
from muster.runtime.config_file import ConfigFile
from muster.runtime.config_warnings import log_config_warnings
from muster.runtime.election import Election
from muster.runtime.eviction_history import EvictionHistory
from muster.runtime.forecaster import Forecast
from muster.runtime.inbox import Inbox
from muster.runtime.lane import Lane, connections
from muster.runtime.loops import MainLoop
from muster.runtime.metrics import Metrics
from muster.runtime.pending_lists import PendingLists
from muster.runtime.planner import Planner
from muster.runtime.publisher import Publisher
from muster.runtime.queue_status import QueueStatusWriter
from muster.runtime.recorder import Recorder
from muster.runtime.routes import Address, Routes, serving
from muster.runtime.steps import Steps
from muster.runtime.traces.tracer import Tracer, open_tracer
from muster.runtime.usage_store import UsageStore
from muster.state.events import ConfigChanged, LeadershipLost
from muster.state.state import State

log = structlog.get_logger()

# With the release of the Lease and the last traces, a stop takes at most ten seconds.
_BIND_DRAIN_SECONDS = 4.0
_STATUS_DRAIN_SECONDS = 1.0
_RELOAD_DRAIN_SECONDS = 15.0  # Nothing is planned meanwhile.
_UVLOOP = {"use_uvloop": True}


class Settings(msgspec.Struct, frozen=True):
    kubeconfig: Path | None
    scheduler_names: list[str]
    listen: Address
    probe_listen: Address | None
    leader_elect: bool
    forecast: Forecast
    config: Path | None = None
    gangs_from_owners: bool = False


def run(settings: Settings) -> None:
    config = ConfigFile(
        settings.config,
        settings.kubeconfig,
        _lease_name(settings),
        gangs_from_owners=settings.gangs_from_owners,
    )
    configure_logging()
    if config.refusal:
        log.error("refused the config; starting on the last published one", cause=config.refusal)
    garbage.start_collecting()
    # After each system call the event loop may wait this long for another thread.
    sys.setswitchinterval(0.0005)
    with open_tracer() as tracer:
        anyio.run(_serve, settings, config, tracer, backend_options=_UVLOOP)


async def _serve(settings: Settings, config: ConfigFile, tracer: Tracer) -> None:
    credentials = await load_credentials(settings.kubeconfig)
    service = _Service(settings, config, tracer, credentials)
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        thread = partial(anyio.run, service.follow_cluster, signals, backend_options=_UVLOOP)
        await anyio.to_thread.run_sync(thread)
    log.info("stopped")


class _Service:
    def __init__(
        self, settings: Settings, config: ConfigFile, tracer: Tracer, credentials: Credentials
    ) -> None:
        self._settings = settings
        self._config, framework = config, config.loaded.framework
        self._server = credentials.server
        # Each part has connections of its own, so that none queues behind another's calls.
        off_loop = credentials.copy()
        self._watch_client = Client(off_loop, connections=0)  # As many as there are watches.
        self._lease_client = Client(off_loop, connections=2)
        widths = binder.WIDTH, evictor.WIDTH, status_writer.WIDTH, provisioner.WIDTH
        sizes = (*map(connections, widths), tenant_status.CONNECTIONS, 3)
        self._write_clients = [Client(credentials, connections=size) for size in sizes]
        # The last is for Queue status, the usage history and the published config.
        bind_client, evict_client, status_client, request_client, tenant_client, client = (
            self._write_clients
        )

        self._state = state = State(framework, settings.scheduler_names)
        self._main, inbox = MainLoop(), Inbox()
        self._metrics = Metrics(state)
        self._recorder = recorder = Recorder(tracer, self._metrics, framework.stopwatch)
        self._informers = informers.Informers(self._watch_client, inbox.deliver)

        binds = Lane(binder.WIDTH)
        status = status_writer.StatusWriter(state, status_client, self._informers.served, binds)
        self._steps = steps = Steps(state, bind_client)
        binding = binder.Binder(
            state, inbox, bind_client, binds, steps, recorder, status.post_event
        )
        evicting = evictor.Evictor(state, inbox, evict_client, status.post_event)
        requests = provisioner.Provisioner(state, inbox, request_client)
        self._urgent = binds, evicting.lane
        self._lanes = (binds, evicting.lane, status.lane, status.large_pods, requests.lane)
        lease_name = _lease_name(settings)
        self._tenant_status = tenant_status.TenantStatusWriter(
            tenant_client, lease_name, binds, lambda: state.leading
        )
        self._evictions = EvictionHistory(self._tenant_status)
        self._actor = Actor(
            state, inbox, recorder, binding, evicting, status, requests, self._evictions
        )
        self._pending = PendingLists(self._actor, self._tenant_status, binds, settings.forecast)
        self._planner = Planner(self._actor, binds, recorder)
        self._queue_status = QueueStatusWriter(state, client, self._informers.queues)

        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        namespace, name = credentials.namespace, lease_name
        self._usage = UsageStore(self._actor, client, namespace, name)
        record = Publication(
            VERSION, tuple(settings.scheduler_names), {}, identity, settings.leader_elect
        )
        self._publisher = Publisher(client, namespace, name, record)
        lease = Lease(self._lease_client, namespace, name, identity)
        self._election = Election(
            lease if settings.leader_elect else None,
            identity,
            self._main,
            self._actor,
            self._informers,
            self._usage,
            self._publisher,
        )
        for each in self._write_clients:
            each.fence(self._election.may_write)
        self._routes = Routes(
            state,
            self._main,
            self._election,
            self._metrics,
            tracer,
            self._informers,
            lambda: config.refusal,
            self._evictions.recent,
        )

    async def follow_cluster(self, signals: AsyncIterator[signal.Signals]) -> None:
        """Runs on the second thread. Starts `_schedule`, and releases the Lease after it ends."""
        listen, probe_listen = self._settings.listen, self._settings.probe_listen
        async with self._watch_client, self._lease_client, AsyncExitStack() as servers:
            await _check_access(self._lease_client, self._server)
            await servers.enter_async_context(serving(listen, self._routes.everything()))
            if probe_listen:
                await servers.enter_async_context(serving(probe_listen, self._routes.probes()))
            log.info("started", server=self._server, scheduler_names=self._settings.scheduler_names)
            await self._election.look()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow_objects)
                tasks.start_soon(self._election.run)
                await self._main.call(self._schedule, signals)
                await self._election.hand_over()
                tasks.cancel_scope.cancel()

    async def _follow_objects(self) -> None:
        """Runs the informers. For a new config, the state is built again from new lists."""
        config = self._config
        while True:
            await self._show_config()
            async with anyio.create_task_group() as tasks:
                watched = *kinds.watched(config.loaded.framework), kinds.PROVISIONING_REQUEST
                tasks.start_soon(self._informers.run, watched)
                missing = config.loaded.framework.missing_policies
                tasks.start_soon(log_config_warnings, missing, self._informers.queues)
                await config.next_good(self._watch_client, self._main, self._show_config)
                log.info("the config has changed")
                await self._election.pause()
                await self._main.call(self._step_down)
                tasks.cancel_scope.cancel()
            await self._main.call(self._start_over)
            self._election.resume()
            self._metrics.config_reloads.inc()

    async def _show_config(self) -> None:
        (config, framework), refusal = self._config.loaded, self._config.refusal
        self._metrics.config_refused.set(bool(refusal))
        await self._main.call(self._publisher.change, config, framework.missing_policies, refusal)

    async def _step_down(self) -> None:
        if self._state.leading:
            self._planner.pause()
            await self._drain(_RELOAD_DRAIN_SECONDS)
            with anyio.move_on_after(_BIND_DRAIN_SECONDS):
                await self._usage.save()
            await self._drain(_STATUS_DRAIN_SECONDS)  # A plan's victims may have left meanwhile.
            await self._actor.apply(LeadershipLost(reloading=True))
            self._planner.resume()

    async def _start_over(self) -> None:
        await self._actor.apply(ConfigChanged(self._config.loaded.framework))
        garbage.collect_all()

    async def _schedule(self, signals: AsyncIterator[signal.Signals]) -> None:
        """The main loop's work, until a signal comes."""
        async with AsyncExitStack() as clients:
            for client in self._write_clients:
                await clients.enter_async_context(client)
            async with anyio.create_task_group() as tasks:
                parts = self._actor, self._planner, self._steps, self._queue_status, self._usage
                for part in (*parts, *self._lanes, self._metrics.lag):
                    tasks.start_soon(part.run)
                tasks.start_soon(self._planner.retry_periodically)
                tasks.start_soon(self._main.beat, self._actor.wait_until_free)
                tasks.start_soon(self._publisher.run, lambda: self._state.leading)
                tasks.start_soon(self._recorder.run, self._state.wants_step)
                tasks.start_soon(garbage.sweep)
                tasks.start_soon(self._tenant_status.run)
                tasks.start_soon(self._evictions.run)
                tasks.start_soon(self._pending.run)
                log.info("stopping", signal=(await anext(signals)).name)
                self._planner.pause()
                async with anyio.create_task_group() as stopping:
                    stopping.start_soon(self._drain, _BIND_DRAIN_SECONDS)
                    with anyio.move_on_after(_BIND_DRAIN_SECONDS):
                        await self._usage.save()
                with anyio.move_on_after(_STATUS_DRAIN_SECONDS):
                    await self._tenant_status.flush()
                tasks.cancel_scope.cancel()
            await self._publisher.sign_off()

    async def _drain(self, most_seconds: float) -> None:
        """Finish the writes that are under way, so that no gang is left half bound or evicted."""
        stages = (self._urgent, most_seconds), (self._lanes, _STATUS_DRAIN_SECONDS)
        for lanes, seconds in stages:
            with anyio.move_on_after(seconds):
                # The result of a step or a bind may lead to more binds.
                await self._actor.apply()
                while self._state.is_midway or not all(lane.idle for lane in lanes):
                    await anyio.sleep(0.05)
                    await self._actor.apply()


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
    default = "muster" if MUSTER in names else f"muster-{min(names)}"
    return os.environ.get("MUSTER_LEASE_NAME") or default
