"""Replays a trace through Muster's own state, planner and plugins, as the FGD paper did.

Pods arrive one at a time until they ask for 130% of the cluster's GPUs. None ever ends, and one
that does not fit is dropped. A card has 1000 gb, so that a thousandth of a GPU is one gb.

The method is from Weng et al., "Beware of Fragmentation", USENIX ATC 2023, and the file format is
that of Alibaba's cluster-trace-gpu-v2023.
"""

import csv
import random
from collections import defaultdict
from functools import cache
from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from muster.cycle.run import run_to_end
from muster.framework import Framework, Reason
from muster.framework.config import Config
from muster.model.constraints import Shape
from muster.model.gpus import GPU, SlicedNode
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.profiles import ProfileName
from muster.model.resources import CPU, MEMORY, PODS
from muster.model.resources import GPU as WHOLE_CARD
from muster.model.selectors import NodeTerm, Requirement
from muster.state import effects, events
from muster.state.state import State

NODE_LIST = "openb_node_list_gpu_node.csv"
LAST_PERCENT = 130

_CARD_GB = 1000
_MIB = 2**20
_MODEL = "nvidia.com/gpu.product"
_PODS_PER_NODE = 1000  # The protocol sets no limit.
_SCHEDULER = "muster"
_NOW = 0.0


class Task(NamedTuple):
    """What one line of a pod list asks for."""

    cpu_milli: int
    memory_mib: int
    num_gpu: int
    gpu_milli: int
    gpu_spec: str

    @property
    def demand(self):
        return self.num_gpu * self.gpu_milli

    @property
    def gpu_resource(self):
        return ProfileName(self.gpu_milli).resource_name if self.is_slice else WHOLE_CARD

    @property
    def is_slice(self):
        return 0 < self.demand < _CARD_GB


def replay(folder, trace, seed, strategy=None):
    """The percentage of GPU that is allocated, by the percentage that has arrived."""
    chance = random.Random(seed)
    machines, tasks = _lines(folder / NODE_LIST), _tasks(folder / f"openb_pod_list_{trace}.csv")
    capacity = _CARD_GB * sum(int(machine["gpu"]) for machine in machines)
    arrivals = _arrivals(tasks, capacity * LAST_PERCENT / 100, chance)
    chance.shuffle(machines)  # Ties go to the earlier node.
    sizes = {task.gpu_resource for task in tasks if task.is_slice}
    state = _cluster([_node(machine, sizes) for machine in machines], strategy)

    arrived = allocated = 0
    samples = defaultdict(list)
    for number, task in enumerate(arrivals):
        arrived += task.demand
        if _submit(state, _pod(f"pod-{number}", task)):
            allocated += task.demand
        samples[round(100 * arrived / capacity)].append(100 * allocated / capacity)
    return {percent: fmean(each) for percent, each in samples.items()}


def _lines(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def _tasks(path):
    return [
        Task(*(int(line[key]) for key in Task._fields[:-1]), line.get("gpu_spec", ""))
        for line in sorted(_lines(path), key=lambda line: line["name"])
    ]


def _arrivals(tasks, target, chance):
    """The trace in random order, thinned out or extended by random draws to meet the target."""
    arrivals = chance.sample(tasks, len(tasks))
    demand = sum(task.demand for task in tasks)
    if demand > target:
        while demand > target:
            demand -= arrivals.pop().demand
        return arrivals
    while demand + (draw := chance.choice(tasks)).gpu_milli <= target:
        arrivals.append(draw)
        demand += draw.demand
    return arrivals


def _node(machine, sizes):
    count, model = int(machine["gpu"]), machine["model"]
    allocatable = {
        CPU: int(machine["cpu_milli"]),
        MEMORY: int(machine["memory_mib"]) * _MIB,
        PODS: _PODS_PER_NODE,
        WHOLE_CARD: count,
        **dict.fromkeys(sizes, _PODS_PER_NODE),  # Advertised already, so that no bind waits.
    }
    cards = SlicedNode(tuple(GPU(model, index, _CARD_GB) for index in range(count)))
    return Node(machine["sn"], allocatable, {_MODEL: model}, cards=cards)


@cache
def _shape(task):
    amounts = {
        CPU: task.cpu_milli,
        MEMORY: task.memory_mib * _MIB,
        PODS: 1,
        task.gpu_resource: task.num_gpu,
    }
    requests = tuple(sorted((name, amount) for name, amount in amounts.items() if amount))
    if not task.gpu_spec:
        return Shape(requests)
    models = Requirement(_MODEL, "In", tuple(task.gpu_spec.split("|")))
    return Shape(requests, required_nodes=(NodeTerm((models,)),))


def _pod(name, task):
    shape = _shape(task)
    return Pod(name, "default", name, dict(shape.requests), shape, scheduler_name=_SCHEDULER)


def _cluster(nodes, strategy):
    config = {"actions": "allocate"}
    if strategy:
        config["tiers"] = [{"plugins": [{"name": "packing", "arguments": {"strategy": strategy}}]}]
    state = State(Framework(Config.parse(config)), [_SCHEDULER])
    for event in (*map(events.NodeUpdated, nodes), events.LeadershipGained(epoch=0)):
        state.apply(event, _NOW)
    return state


def _submit(state, pod):
    """Give a pod one cycle. Then start it where it was bound, or else delete it."""
    state.apply(events.PodUpdated(pod), _NOW)
    state.settle(_NOW)
    attempt = state.open_attempt(_NOW)
    state.close_attempt(run_to_end(state.framework, attempt.context), pod.uid, _NOW)
    for effect in state.settle(_NOW):
        if isinstance(effect, effects.BindPod):
            running = structs.replace(effect.pod, node=effect.node, phase="Running", started=True)
            state.apply(events.PodUpdated(running), _NOW)
            return True
    _, cause = state.views.waiting(pod.uid)
    if cause.reason is not Reason.UNSCHEDULABLE:
        raise RuntimeError(f"{pod} was refused, and not for lack of room: {cause.message}")
    state.apply(events.PodDeleted(pod.uid), _NOW)
    return False
