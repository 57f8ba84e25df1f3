"""The faults. Small ones come thick and fast; upheavals come one at a time, in among them."""

import itertools
import json
from contextlib import contextmanager, suppress

import aiohttp
import anyio
from aiohttp import web

from muster.sandbox.devices import claiming, gpu_slice
from tests.chaos.checker import CARD_GB
from tests.chaos.replicas import (
    PATIENCE_SECONDS,
    is_bind,
    is_claim_write,
    is_eviction,
    is_pod_watch,
)
from tests.chaos.workload import MAIN
from tests.support.manifests import gang, node, owned_by, pod, queue, slice_of, sliced_node
from tests.support.proxy import answer, cut_mid_line, hang, lose_answer, relay
from tests.support.waiting import eventually

_serial = itertools.count()
_EXPIRED = {"type": "ERROR", "object": {"code": 410, "reason": "Expired", "message": "too old"}}
_RENEW_DEADLINE_SECONDS = 10
_CHANCE_SECONDS = 1.5  # For a call to come that a fault can spoil.
_STAGED = "late", "cut", "rival", "move"  # How the names of upheavals' pods begin.


@contextmanager
def _injected(replicas, fault, **terms):
    """Yields a function that tells whether the fault has struck."""
    rules = [replica.proxy.inject(fault, **terms) for replica in replicas]
    try:
        yield lambda: any(rule.hits for rule in rules)
    finally:
        for replica, rule in zip(replicas, rules, strict=True):
            replica.proxy.remove(rule)


async def _until(check, seconds):
    with suppress(AssertionError):
        return await eventually(check, within_seconds=seconds)


def _is_staged(call):
    """An upheaval has its own plans for these."""
    return is_bind(call) and call.path.split("/")[-2].startswith(_STAGED)


async def _spoil(run, fault, when, *, times=None, reconnect=False):
    terms = {"when": lambda call: when(call) and not _is_staged(call)}
    with _injected(run.replicas, fault, times=times or run.random.randint(1, 5), **terms) as hit:
        for replica in run.replicas if reconnect else ():
            replica.proxy.hang_up(lambda call: is_pod_watch(call) and not call.silenced)
        if await _until(hit, _CHANCE_SECONDS):
            await anyio.sleep(0.3)
        return hit()


def _is_write(call):
    return is_bind(call) or is_eviction(call) or is_claim_write(call)


def _some_calls(run):
    return run.random.choice([is_bind, _is_write, lambda call: True])


# Each small fault returns whether it struck.


async def gone(run):
    fault = run.random.choice([answer(410), answer(200, json.dumps(_EXPIRED) + "\n")])
    return await _spoil(run, fault, is_pod_watch, times=1, reconnect=True)


async def too_many_requests(run):
    return await _spoil(run, answer(429, "slow down", {"Retry-After": "1"}), _some_calls(run))


async def server_error(run):
    return await _spoil(run, answer(run.random.choice([500, 502, 503, 504])), _some_calls(run))


async def lost_reply(run):
    return await _spoil(run, lose_answer, _is_write)


async def watch_cut_mid_line(run):
    return await _spoil(run, cut_mid_line, is_pod_watch, times=1, reconnect=True)


async def watch_stall(run):
    """Work goes on with a stale view. `long_stall` leaves it to Muster to notice."""
    proxy = run.random.choice(run.replicas).proxy
    stalled = proxy.silence(lambda call: call.is_watch and not call.silenced)
    await anyio.sleep(run.random.uniform(0.5, 2))
    proxy.hang_up(lambda call: call in stalled)
    return bool(stalled)


async def token_rotation(run):
    await run.account.rotate()
    return True


async def pod_deleted(run):
    """After its place was chosen, and before its bind arrives."""

    async def delete_first(call):
        *_, namespace, _, name, _ = call.path.split("/")
        await run.workload.delete(name, namespace, grace=0)
        return await relay(call)

    return await _spoil(run, delete_first, is_bind, times=1)


async def node_deleted(run):
    """While a bind to it is on its way."""
    targets = []

    async def delay(call):
        targets.append(json.loads(call.body)["target"]["name"])
        await anyio.sleep(0.4)
        return await relay(call)

    with _injected(
        run.replicas, delay, when=lambda c: is_bind(c) and not _is_staged(c), times=1
    ) as hit:
        await _until(hit, _CHANCE_SECONDS)
    if targets:
        await run.workload.replace_node(targets[0])
    return hit()


async def collector_trouble(run):
    """It turns dead, slow or healthy, and stays so until the next time."""
    run.collector.mode = run.random.choice([m for m in Collector.MODES if m != run.collector.mode])
    return True


class Collector:
    MODES = ("dead", "slow", "healthy")

    def __init__(self):
        self.mode = "slow"

    async def handle(self, request):
        await request.read()
        while self.mode == "slow":  # noqa: ASYNC110
            await anyio.sleep(0.2)
        if self.mode == "dead" and request.transport:
            request.transport.abort()
        return web.Response()


SMALL = (
    *(gone, too_many_requests, server_error, lost_reply, watch_cut_mid_line, watch_stall),
    *(token_rotation, pod_deleted, node_deleted, collector_trouble),
)


async def kill_in_mid_gang(run):
    """One bind of a new gang lands, and the others never do.

    Two more gangs get as far as having their claims written. One of them then loses a member, so
    the next leader must finish the one and clear the claims of the other.
    """
    leader, label, jobs = await run.leader(), f"cut{next(_serial)}", run.checker.jobs
    pods = gang(label, [0] * 4, settings={"wait-time": "3s"}, **_options(label, "serving", MAIN))
    pool, claimants = {"pool": label}, (f"{label}.whole", f"{label}.short")
    stage = [queue(label), node(label, gpus=0, labels=pool), gpu_slice(label, 4)]
    for name in claimants:
        pods += (claiming(p, "gpus-1") for p in gang(name, [0] * 2, **_options(name, label, pool)))
    rest = {each["metadata"]["name"] for each in pods[1:]}

    def is_under_way():
        written = all(name in jobs and len(jobs[name].served) == 2 for name in claimants)
        return written and label in jobs and jobs[label].bound

    with _injected([leader], hang, when=lambda c: is_bind(c) and c.path.split("/")[-2] in rest):
        await run.cluster.create_all([*stage, *pods])
        await _until(is_under_way, 20)
        leader.service.kill()
    await run.workload.delete(f"{label}.short-1", grace=0)
    run.props += label, *claimants
    run.scenery += stage
    await run.shorten_lease(leader)
    await run.restart(leader)


async def scatter(run):
    """A large pod can start only if a service moves. The service's next pod comes after a rival."""
    name, jobs = f"move{next(_serial)}", run.checker.jobs
    pool = {"pool": name}
    *first, spare = stage = [
        queue(name),
        *(node(f"{name}-{n}", gpus=n, labels=pool) for n in (4, 2)),
    ]

    def member(role, gpus, serial=0, **options):
        label = f"{name}.{role}"
        return pod(f"{label}-{serial}", gpus, **_options(label, name, pool), **options)

    def replica(serial):
        return member("service", 2, serial, metadata=owned_by("ReplicaSet", name))

    def runs(role):
        return f"{name}.{role}" in jobs and jobs[f"{name}.{role}"].bound

    await run.cluster.create_all([*first, replica(0)])
    await _until(lambda: runs("service"), 30)
    await run.cluster.create_all([spare, member("large", 4)])
    await _until(lambda: not runs("service"), 30)
    await run.cluster.create_all([member("rival", 2)])
    await run.cluster.create_all([replica(1)])
    await _until(lambda: runs("large") and (runs("service") or runs("rival")), 30)
    run.checker.seen["moves that kept their place"] += bool(runs("large") and runs("service"))
    run.props += (f"{name}.{role}" for role in ("service", "large", "rival"))
    run.scenery += stage


async def clean_stop(run):
    leader = await run.leader()
    assert await leader.service.terminate() == 0
    await run.restart(leader)


async def config_reload(run):
    """Both replicas build their state anew, and the leader keeps its Lease."""

    async def reloads():
        metrics = [await each.service.metrics() for each in run.replicas]
        return [each["muster_config_reloads_total"] for each in metrics]

    async def all_have_reloaded():
        return all(now > then for now, then in zip(await reloads(), before, strict=True))

    before = await reloads()
    run.config.change()
    await eventually(all_have_reloaded, within_seconds=PATIENCE_SECONDS)


async def api_server_restart(run):
    run.server.restart()
    await run.server.ready()


async def long_stall(run):
    leader = await run.leader()
    stalled = await eventually(
        lambda: leader.proxy.silence(lambda c: is_pod_watch(c) and not c.silenced)
    )
    await eventually(lambda: not any(call.request.transport for call in stalled), within_seconds=90)


async def freeze_past_the_lease(run, meanwhile=None):
    """Its binds in flight land late: on a node, a card and a limit that are taken by then."""
    leader, name, held = await run.leader(), f"late{next(_serial)}", []
    stage, late, rivals = _contest(name)
    await run.cluster.create_all(stage)

    async def hold(call):
        held.append(call)
        await hang(call)

    with _injected([leader], hold, when=lambda call: is_bind(call) and f"/{name}-" in call.path):
        await run.cluster.create_all(late)
        await _until(lambda: len({call.path for call in held}) == len(late), 30)
        await leader.freeze()
    past_its_deadline = anyio.current_time() + _RENEW_DEADLINE_SECONDS
    await run.cluster.create_all(rivals)
    if meanwhile:
        await meanwhile(run)
    await anyio.sleep_until(past_its_deadline)
    await run.shorten_lease(leader)
    jobs, labels = run.checker.jobs, [each["metadata"]["labels"]["job"] for each in rivals]
    await _until(lambda: all(label in jobs and jobs[label].bound for label in labels), 60)
    await anyio.sleep(1)  # The API server keeps the times of binds in whole seconds.
    for call in held:
        with suppress(aiohttp.ClientError):
            async with call.send(token=run.cluster.plane.token):
                pass
    leader.resume()
    run.props += (each["metadata"]["labels"]["job"] for each in (*late, *rivals))
    run.scenery += stage


def _contest(name):
    """Three gangs, and for each a rival that the next leader prefers and that takes its room."""
    pool = {"pool": name}
    stage = [
        node(f"{name}-whole", gpus=4, labels=pool),
        sliced_node(f"{name}-sliced", 1, gb=CARD_GB, labels=pool),
        queue(name),
        queue(f"{name}-tight", limit={"cpu": 2}),
    ]
    late, rivals = [], []
    for kind, gpus, requests, team in (
        ("node", 2, {}, name),
        ("card", 0, slice_of(CARD_GB // 2), name),
        ("limit", 0, {}, f"{name}-tight"),
    ):
        label = f"{name}-{kind}"
        late += gang(label, [gpus] * 2, **_options(label, team, pool, requests))
        options = _options(f"rival.{label}", team, pool, requests)
        rivals.append(pod(f"rival.{label}", gpus, priorityClassName="high", **options))
    return stage, late, rivals


def _options(label, team, pool, requests=()):
    labels = {"job": label, "muster.dev/queue": team}
    return {"labels": labels, "nodeSelector": pool, "requests": {"cpu": 1, **dict(requests)}}
