"""What `make bench` runs, and the targets that it holds Muster to."""

from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import uvloop
from msgspec import structs

from muster.sandbox.control_plane import control_plane
from tests.bench import scaling
from tests.bench.backlog import Backlog
from tests.bench.claims import Claims
from tests.bench.contenders import BIND_ONLY, CONTENDERS, KUBE_SCHEDULER, MUSTER_NAME, run_muster
from tests.bench.explain import explain_last
from tests.bench.job_sets import JobSets
from tests.bench.noise import NOISES, QUIET, beside_noise
from tests.bench.race import race
from tests.bench.real_backlog import RealBacklog
from tests.bench.restart import fill, restart
from tests.bench.steady import trickle
from tests.bench.turnover import turn_over

GANGS, SINGLES = "muster, PodGroups of 8", "muster, single pods"

DRAIN_ROWS = {
    "pods_per_second": "pods/s",
    "bound_seconds": "seconds, first binding to last",
    "cpu_ms_per_pod": "CPU per pod, ms",
    "peak_memory_mib": "peak memory, MiB",
    "writes_per_pod": "API writes per pod",
    "drained_seconds": "once Events have drained: seconds",
    "drained_cpu_ms_per_pod": "  CPU per pod, ms",
    "drained_writes_per_pod": "  API writes per pod",
    "startup_seconds": "seconds from start to first binding",
}
REAL_ROWS = DRAIN_ROWS | {"cpu_ms_per_update": "CPU per status update, ms"}
STEADY_ROWS = {"median_ms": "median latency, ms", "p99_ms": "p99 latency, ms"}
NOISE_ROWS = {"worst_ms": "worst wait, ms", "median_ms": "median wait, ms"}
SIMULATE_ROWS = {"cpu_ms_per_pod": "CPU per pod, ms", "memory_kib_per_pod": "peak KiB per pod"}
CPU_ROWS = {"cpu_seconds": "CPU seconds"}
TURNOVER_ROWS = {
    "cpu_ms_per_end": "CPU per freed place, ms",
    "end_to_bind_ms": "from an end to the next bind, ms",
    "idle_cpu_percent": "idle CPU, %",
    "ends_with_a_bind": "ends that led to a bind",
    "writes_per_end": "API writes per end",
}
RESTART_ROWS = {
    "restart_seconds": "restart: seconds to the first bind",
    "failover_seconds": "failover: seconds to the first bind",
    "peak_memory_mib": "peak memory, MiB",
}


class Target(NamedTuple):
    """A bound on one figure of an entrant, as a multiple of a rival's."""

    entrant: str
    rival: str
    field: str
    least: float = 0.0
    most: float = float("inf")


class Workload(NamedTuple):
    title: str
    entrants: dict  # Each name's way to run once.
    rows: dict
    targets: list


def on_fresh_plane(measure, *arguments):
    with control_plane() as plane:
        return uvloop.run(measure(plane, *arguments))


def entrant(measure, backlog, name):
    return partial(on_fresh_plane, measure, backlog, name, CONTENDERS[name])


def drainers(gangs):
    singles = structs.replace(gangs, gang_size=1, pod_groups=False)
    return {
        GANGS: entrant(race, gangs, MUSTER_NAME),
        SINGLES: entrant(race, singles, MUSTER_NAME),
        **{name: entrant(race, singles, name) for name in (KUBE_SCHEDULER, BIND_ONLY)},
    }


def drain(nodes, pods, *, compares_memory=False):
    targets = []
    for name in (GANGS, SINGLES):
        targets += [
            Target(name, KUBE_SCHEDULER, "pods_per_second", least=3),
            Target(name, BIND_ONLY, "pods_per_second", least=0.75),
            Target(name, KUBE_SCHEDULER, "cpu_ms_per_pod", most=1 / 3),
            *[Target(name, KUBE_SCHEDULER, "peak_memory_mib", most=1)] * compares_memory,
        ]
    entrants = drainers(Backlog(nodes, pods, gang_size=8, pod_groups=True))
    return Workload(f"{pods:,} one-GPU pods onto {nodes:,} nodes", entrants, DRAIN_ROWS, targets)


def real(nodes, pods):
    bounds = {"cpu_ms_per_pod": 0.5, "cpu_ms_per_update": 1, "peak_memory_mib": 1}
    return Workload(
        f"{pods:,} pods onto {nodes:,} nodes, all of real size",
        drainers(RealBacklog(nodes, pods, gang_size=8, pod_groups=True)),
        REAL_ROWS,
        [
            Target(name, KUBE_SCHEDULER, field, most=most)
            for name in (GANGS, SINGLES)
            for field, most in bounds.items()
        ],
    )


def duel(title, measure, backlog, rival, rows, fields, most):
    names = MUSTER_NAME, rival
    entrants = {name: entrant(measure, backlog, name) for name in names}
    return Workload(title, entrants, rows, [Target(*names, each, most=most) for each in fields])


def growth(title, run, size, rows, bounds):
    """`run` at a tenth of the size, and at all of it."""
    entrants = {f"{each:,}": partial(run, each) for each in (size // 10, size)}
    small, large = entrants
    targets = [Target(large, small, field, most=most) for field, most in bounds.items()]
    return Workload(title, entrants, rows, targets)


def simulated(manifests):
    return lambda size: scaling.simulate(partial(manifests, size))


def tenfold(title, run, size):
    return growth(title, run, size, CPU_ROWS, {"cpu_seconds": 15})


def owners(nodes, pods):
    """The same JobSets twice: their pods name their gangs, or Muster reads their owners."""

    def run_once(*flags):
        backlog = JobSets(nodes, pods, gang_size=8, annotated=not flags)
        return on_fresh_plane(race, backlog, MUSTER_NAME, lambda plane: run_muster(plane, *flags))

    by_owner, by_annotation = "gangs from owners", "gangs by annotation"
    return Workload(
        f"{pods:,} pods in JobSets of 8 onto {nodes:,} nodes",
        {by_owner: partial(run_once, "--gangs-from-owners"), by_annotation: run_once},
        DRAIN_ROWS,
        [Target(by_owner, by_annotation, "cpu_ms_per_pod", most=1.1)],
    )


def noise(nodes):
    return Workload(
        f"Small pods beside a noisy tenant, on {nodes:,} nodes",
        {name: partial(on_fresh_plane, beside_noise, nodes, each) for name, each in NOISES.items()},
        NOISE_ROWS,
        [
            Target(name, QUIET, field, most=10)
            for name in NOISES
            for field in NOISE_ROWS
            if name != QUIET
        ],
    )


@contextmanager
def restarts(nodes):
    """All runs share one control plane, which takes minutes to fill and which none changes."""
    with control_plane() as plane:
        uvloop.run(fill(plane, nodes))

        def run_once(name):
            return uvloop.run(restart(plane, name, CONTENDERS[name]))

        names = MUSTER_NAME, KUBE_SCHEDULER
        yield Workload(
            f"A restart and a failover, with {nodes:,} nodes and {10 * nodes:,} pods of real size",
            {name: partial(run_once, name) for name in names},
            RESTART_ROWS,
            [Target(*names, each, most=1) for each in ("restart_seconds", "failover_seconds")],
        )


def month(released):
    run = partial(scaling.simulate, scaling.month)
    return Workload(
        "muster simulate on a busy month of 20,000 jobs",
        {MUSTER_NAME: run, "the first release": partial(run, released)},
        CPU_ROWS | SIMULATE_ROWS,
        [Target(MUSTER_NAME, "the first release", "cpu_seconds", most=0.2)],
    )


def workloads(released):
    """By name, each as a context manager. `released` is the first release's `muster`."""
    plain = {
        "real": real(1_000, 5_000),
        "drain": drain(1_000, 5_000),
        "large": drain(5_000, 10_000, compares_memory=True),
        "gang": duel(
            "One gang of 1,024 pods on 1,000 nodes",
            race,
            Backlog(1_000, 1_024, gang_size=1_024),
            BIND_ONLY,
            DRAIN_ROWS,
            ["bound_seconds"],
            most=1.3,
        ),
        "steady": duel(
            "50 single pods a second on 1,000 nodes, from creation to binding",
            trickle,
            Backlog(1_000, 1_000, gang_size=1),
            KUBE_SCHEDULER,
            STEADY_ROWS,
            STEADY_ROWS,
            most=1.5,
        ),
        "full": growth(
            "Pods end on a full cluster of 1,000 nodes and 30 queues, while so many gangs wait",
            partial(on_fresh_plane, turn_over, 1_000),
            1_000,
            TURNOVER_ROWS,
            dict.fromkeys(["cpu_ms_per_end", "end_to_bind_ms", "idle_cpu_percent"], 2),
        ),
        "noise": noise(1_000),
        "claims": duel(
            "2,000 pods with a ResourceClaim each onto 500 nodes of 8 devices",
            race,
            Claims(500, 2_000, gang_size=1),
            KUBE_SCHEDULER,
            DRAIN_ROWS,
            ["bound_seconds", "cpu_ms_per_pod"],
            most=0.5,
        ),
        "owners": owners(1_000, 5_000),
        "simulate": growth(
            "muster simulate on so many nodes, with 30 pods for each",
            simulated(scaling.gangs),
            5_000,
            SIMULATE_ROWS,
            {"cpu_ms_per_pod": 2, "memory_kib_per_pod": 1},
        ),
        "queues": tenfold("Queues with a pod each", simulated(scaling.queues), 5_000),
        "reclaims": tenfold("Single pods that each reclaim", simulated(scaling.reclaims), 4_000),
        "slices": tenfold("Slice pods of 40 sizes", simulated(scaling.slices), 2_000),
        "explain": tenfold(
            "muster explain on the last of so many waiting gangs, on 1,000 full nodes",
            partial(on_fresh_plane, explain_last, 1_000),
            2_000,
        ),
        "month": month(released),
    }
    return {name: nullcontext(each) for name, each in plain.items()} | {"restart": restarts(5_000)}
