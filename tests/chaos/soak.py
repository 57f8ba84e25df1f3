"""`make soak`: hand-over times, then 2,000 faults or more, then whether memory stayed flat."""

import argparse
import itertools
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anyio

import tests.conftest  # noqa: F401  It keeps every process here away from real clusters.
from muster.sandbox.control_plane import control_plane
from tests.chaos import faults
from tests.chaos.replicas import PATIENCE_SECONDS, is_bind
from tests.chaos.run import open_run
from tests.support.cluster import open_cluster
from tests.support.manifests import pod
from tests.support.proxy import relay
from tests.support.waiting import eventually

# The first rounds replace processes. In the others the same two live on, so that a leak would show.
_DEADLY = [faults.kill_in_mid_gang, faults.clean_stop]
_FREEZE, _RESTART = faults.freeze_past_the_lease, faults.api_server_restart
_ROUNDS = [
    [*_DEADLY, faults.scatter, *_DEADLY, _FREEZE, _RESTART],
    [_FREEZE, _RESTART],
    [_FREEZE, faults.long_stall],
    [_FREEZE, _RESTART],
    [_FREEZE],
    [_FREEZE, _FREEZE],
]
_ROUNDS_WITH_A_RELOAD = 2  # It builds the state anew, which later on would hide a leak.
_FAULTS_PER_REPEAT = 1000  # A longer run repeats each round's upheavals.
_LANES = 5
_MOST_GROWTH_MIB = 4
_HAND_OVERS = 3


async def hand_over(run, probe, *, kill):
    """The seconds from the signal to the standby's first bind, with pods arriving all along."""
    leader = await run.leader()
    [standby] = [each for each in run.replicas if each is not leader]
    await standby.service.ready()
    await anyio.sleep(run.random.uniform(0, 2))
    rule, began = standby.proxy.inject(relay, when=is_bind), time.monotonic()
    leader.service.kill() if kill else leader.service.program.process.terminate()
    labels = {"job": probe, "muster.dev/queue": "serving"}
    await eventually(lambda: kill or '"stopping"' in leader.service.log)
    await run.cluster.create(pod(probe, requests={"cpu": 1}, labels=labels))
    await eventually(lambda: rule.hits)
    seconds = time.monotonic() - began
    standby.proxy.remove(rule)
    await run.workload.delete(probe, grace=0)
    await leader.service.exited()
    await run.restart(leader)
    return seconds


async def soak(run, least_faults):
    memory, began = [], time.monotonic()
    repeats = max(round(least_faults / _FAULTS_PER_REPEAT), 1)
    for at, upheavals in enumerate(_ROUNDS, start=1):
        due = least_faults * at / len(_ROUNDS)
        await run.storm(
            *[faults.config_reload] * (at <= _ROUNDS_WITH_A_RELOAD),
            *run.random.sample(upheavals * repeats, len(upheavals) * repeats),
            lanes=_LANES,
            until=lambda due=due: run.struck.total() >= due,
            within_seconds=PATIENCE_SECONDS + least_faults / len(_ROUNDS),
        )
        wrong = await run.rest()
        memory.append([each.resident_mib for each in run.replicas])
        sizes = " and ".join(f"{each:.1f}" for each in memory[-1])
        done = f"{run.struck.total()} faults, {run.checker.seen['binds']} binds"
        print(f"round {at}: {time.monotonic() - began:.0f} s, {done}, {sizes} MiB", flush=True)
        if wrong:
            return wrong
    # By the middle, both have led and their caches are warm.
    growth = max(b - a for a, b in zip(memory[len(memory) // 2 - 1], memory[-1], strict=True))
    print(f"memory grew by at most {growth:.1f} MiB over the second half")
    return [f"memory: it grew by {growth:.1f} MiB"] if growth > _MOST_GROWTH_MIB else []


async def main(plane, options):
    async with (
        open_cluster(plane) as cluster,
        open_run(cluster, options.seed, planted=options.plant) as run,
    ):
        run.patience_seconds = 20 if options.plant else PATIENCE_SECONDS
        probes = (f"probe{at}" for at in itertools.count())
        for name, kill in () if options.plant else (("clean stop", False), ("kill", True)):
            times = [await hand_over(run, next(probes), kill=kill) for _ in range(_HAND_OVERS)]
            print(
                f"{name}: median {statistics.median(times):.1f} s, worst {max(times):.1f} s",
                flush=True,
            )
        wrong = await soak(run, options.faults)
        for counts in (run.struck, run.changed, run.checker.seen):
            for name, count in sorted(counts.items()):
                print(f"{count:7} {name.replace('_', ' ')}")
        print(*wrong[:20] or ["every rule held"], sep="\n")
        if wrong:
            kept = Path(tempfile.mkdtemp(prefix="muster-soak-"))
            for program in cluster.programs:
                shutil.copy(program.log_path, kept)
            print(f"the replicas' logs are in {kept}")
        for program in cluster.programs:
            program.kill()
        cluster.programs.clear()  # Or their logs would be printed.
        return bool(wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=int, default=2000, help="the least number to inject")
    parser.add_argument("--plant", metavar="BUG", help="a function of tests/chaos/bugs.py")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    with control_plane() as plane:
        sys.exit(anyio.run(main, plane, options))
