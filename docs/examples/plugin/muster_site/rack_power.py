"""Keeps each rack within its power budget, and prefers cool nodes with cheap electricity."""

from structlog import get_logger

from muster.framework import (
    Arguments,
    BindContext,
    Change,
    CycleState,
    Depends,
    Framework,
    Mask,
    NodeRow,
    Nodes,
    Options,
    Plugin,
    Pod,
    Scope,
    Scores,
    parse_arguments,
)

GPU = "nvidia.com/gpu"
RACK = "example.com/rack"
COOLING = "example.com/cooling"
TARIFF = "example.com/tariff"
WATTS = "example.com/watts"

log = get_logger()


class _Options(Options, frozen=True):
    rack_watts: int
    gpu_watts: int = 700
    tariff_weight: float = 200.0


class RackPower(Plugin):
    def __init__(self, arguments: Arguments) -> None:
        self._options = parse_arguments(arguments, _Options)

    def on_plugin_init(self, framework: Framework) -> None:
        framework.add_predicate_fn(_cooling_failure, _reads_labels)
        framework.add_batch_predicate_fn(self._over_budget, _reads_rack)
        framework.add_node_order_fn(_liquid_bonus, _reads_labels)
        framework.add_node_map_fn(_tariff, _reads_labels)
        framework.add_node_reduce_fn(self._cheapest_first)
        framework.wake_on(Change.POD_RELEASED | Change.NODE_LABELS | Change.NODE_REMOVED)

    def on_cycle_start(self, framework: Framework) -> None:
        framework.cycle_state[WATTS] = {}

    def setup_bind_context_extension(self, state: CycleState, context: BindContext) -> None:
        if watts := _gpus(context.pod) * self._options.gpu_watts:
            context.annotations[WATTS] = str(watts)
            state[WATTS][context.pod.uid] = watts

    def on_cycle_end(self, framework: Framework) -> None:
        if planned := framework.cycle_state.get(WATTS):
            log.info("power planned", watts=sum(planned.values()))

    def _over_budget(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        # `nodes` may be only a part of a rack, so the sums are made over the whole cluster.
        cluster = nodes.snapshot.nodes
        racks = cluster.label(RACK)
        gpus = racks.total(cluster.measure(_busy_gpus)) + _gpus(pod)
        over = (gpus * self._options.gpu_watts > self._options.rack_watts) & ~racks.among([None])
        return {"node(s) were in a rack with no power to spare": over[nodes.rows]}

    def _cheapest_first(self, pod: Pod, tariffs: Scores) -> Scores:
        spread = tariffs.max() - tariffs.min()
        return self._options.tariff_weight * (tariffs.max() - tariffs) / (spread or 1.0)


def _reads_labels(pod: Pod) -> Depends | None:
    return Depends(Scope.NODE) if _gpus(pod) else None


def _reads_rack(pod: Pod) -> Depends | None:
    return Depends(Scope.DOMAIN, key=_gpus(pod), domain=RACK) if _gpus(pod) else None


def _cooling_failure(pod: Pod, row: NodeRow) -> str | None:
    return "node(s) had failed cooling" if row.node.labels.get(COOLING) == "failed" else None


def _liquid_bonus(pod: Pod, row: NodeRow) -> float:
    return 50.0 if row.node.labels.get(COOLING) == "liquid" else 0.0


def _tariff(pod: Pod, row: NodeRow) -> float:
    return float(row.node.labels.get(TARIFF, 0))


def _gpus(pod: Pod) -> int:
    return pod.requests.get(GPU, 0)


def _busy_gpus(row: NodeRow) -> int:
    return row.requested.get(GPU, 0)
