"""An overview as Prometheus series. However many queues there are, the series are bounded."""

from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from muster.model.causes import Reason
from muster.model.queues import GPU_MEMORY, GPU_PARTS, is_in_gpu_parts
from muster.model.resources import CPU, GPU, MEMORY
from muster.model.usage import summed
from muster.runtime.status.cards import Tally
from muster.runtime.status.overview import Overview, QueueUse
from muster.state.views import IN_LINE

MOST_QUEUES = 100
MOST_RESOURCES = 8  # Of one queue.

_ALWAYS = (GPU, GPU_MEMORY, CPU, MEMORY)
_PER_UNIT = {CPU: 1000}
_WAIT_BUCKETS = tuple(4**power for power in range(10))  # Up to three days.
_COUNTERS = {
    "used": "GPU time of bound pods.",
    "borrowed": "The part of the used GPU time that was above the queue's guarantee.",
    "lost": "GPU time that evicted pods had run.",
    "held": "GPU time that was held or reserved with nothing running.",
}


def gauges(overview: Overview) -> Iterator[Metric]:
    """Only the leader reports more than pending pods, so a sum over replicas is right."""
    yield GaugeMetricFamily(
        "muster_pending_pods", "Our pods that have no node.", overview.pending_pods
    )
    if overview.gpus is not None:
        counts = {str(each): overview.reasons.get(each, 0) for each in (*Reason, IN_LINE)}
        yield _by("reason", "muster_waiting_gangs", "Gangs, pods and Jobs that wait.", **counts)
        yield from _of_gpus(overview.gpus)
        yield from _of_queues(overview)
        yield from _of_usage(overview)


def resources_of(queue: QueueUse) -> list[str]:
    """Pods may ask for resources of any name, so beyond the usual, only a queue's own count."""
    named = sorted({*queue.guarantee, *queue.limit}.difference(_ALWAYS))
    return [*_ALWAYS, *named][:MOST_RESOURCES]


def _of_gpus(gpus: Tally) -> Iterator[GaugeMetricFamily]:
    yield _by(
        "state",
        "muster_gpus",
        "GPUs. A slice counts as its share of a card.",
        allocated=gpus.allocated,
        held=gpus.held,
        free=gpus.free,
        unavailable=gpus.unavailable,
    )
    yield _by(
        "within",
        "muster_gpus_fragmented",
        "Free GPUs in a node, or in a card, that is partly in use.",
        node=gpus.free_in_used_nodes,
        card=gpus.free_in_used_cards,
    )
    yield GaugeMetricFamily(
        "muster_gpus_most_free_on_a_node",
        "The most whole GPUs that one pod could get now.",
        gpus.most_free_on_a_node,
    )


def _of_queues(overview: Overview) -> Iterator[GaugeMetricFamily]:
    def family(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"muster_queue_{name}", meaning, labels=["queue", *labels])

    used = family("used", "What a queue and those below it use, holds included.", "resource")
    running = family("running", "The part of that which bound pods use.", "resource")
    held = family("held", "The part that is held or reserved for pods with no node.", "resource")
    guarantee = family("guarantee", "What a queue is guaranteed.", "resource")
    limit = family("limit", "The most that a queue may use.", "resource")
    waiting = family("waiting_gangs", "What waits in a queue and in those below it.")
    longest = family("longest_wait_seconds", "The age of the oldest of those.")
    # An order that does not depend on the load, so that no series comes and goes with it.
    shown = sorted(overview.queues, key=lambda each: len(each.ancestors))[:MOST_QUEUES]
    for queue in shown:
        waiting.add_metric([queue.name], queue.waiting)
        longest.add_metric([queue.name], max(overview.at - (queue.waiting_since or overview.at), 0))
        for resource in resources_of(queue):
            labels = [queue.name, resource]
            unit = GPU_PARTS if is_in_gpu_parts(resource) else _PER_UNIT.get(resource, 1)
            in_all, on_hold = queue.used.get(resource, 0), queue.held.get(resource, 0)
            used.add_metric(labels, in_all / unit)
            running.add_metric(labels, max(in_all - on_hold, 0) / unit)
            held.add_metric(labels, on_hold / unit)
            for bound, amounts in ((guarantee, queue.guarantee), (limit, queue.limit)):
                if resource in amounts:
                    bound.add_metric(labels, amounts[resource] / unit)
    yield from (used, running, held, guarantee, limit, waiting, longest)
    omitted = len(overview.queues) - len(shown)
    yield GaugeMetricFamily("muster_queues_omitted", "Queues that have no series.", omitted)


def _of_usage(overview: Overview) -> Iterator[Metric]:
    for name, meaning in _COUNTERS.items():
        labels = ["queue", "model"]
        counter = CounterMetricFamily(f"muster_gpu_{name}_seconds", meaning, labels=labels)
        for key, usage in overview.counted.items():
            counter.add_metric([key.queue, key.model], getattr(usage, name))
        yield counter
    meaning = "How long gangs and lone pods with GPUs waited to start."
    waits = HistogramMetricFamily("muster_start_wait_seconds", meaning, labels=["queue"])
    for queue, usage in summed((k.queue, each) for k, each in overview.counted.items()).items():
        buckets = [(f"{most}.0", usage.starts_within(most)) for most in _WAIT_BUCKETS]
        waits.add_metric([queue], [*buckets, ("+Inf", sum(usage.waits.values()))], None)
    # Prometheus gives the label `namespace` to the target, which is Muster.
    labels = ["queue", "workload_namespace", "model"]
    running = GaugeMetricFamily("muster_running_gpus", "The GPUs of bound pods.", labels=labels)
    for key, gpus in overview.running.items():
        running.add_metric(key, gpus)
    yield from (waits, running)


def _by(label: str, name: str, meaning: str, /, **values: float) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], round(value, 6))
    return family
