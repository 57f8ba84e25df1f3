"""The default strategy: put a pod where it costs the least of what later pods could use."""

from operator import attrgetter

import numpy as np

from muster.framework import NodeRow, Nodes, SchedulingContext, Scores
from muster.model.gpus import GPU
from muster_plugins.packing.capacity import Card, Request
from muster_plugins.packing.mix import RecentPods
from muster_plugins.packing.strategies import Strategy, lower_is_better
from muster_plugins.packing.usable import Estimator, NodeState

# A small cost for each free GPU breaks ties towards the fuller node or card. That leaves whole
# nodes for big pods that have not been seen yet.
_TIE_BREAK = 1e-6
_MOST_RATINGS, _RATINGS_PER_NODE = 20_000, 32
# Up to this many nodes, looking at each is cheaper than grouping the whole cluster.
_FEW_NODES = 8


class KeepUsable(Strategy):
    reads_request = True

    def __init__(self) -> None:
        self._recent = RecentPods()
        self._estimator = Estimator(self._recent.mix)
        self._ratings: dict[tuple[Request, NodeState], float] = {}
        self._first_cycle = True

    def learn(self, context: SchedulingContext) -> None:
        mix = self._recent.mix
        if self._first_cycle:  # After a restart, the nodes' pods are the only history.
            self._first_cycle = False
            placed = (pod for row in context.snapshot.nodes for pod in row.pods)
            self._recent.add(sorted(placed, key=attrgetter("created")))
        for demand in context.demands:
            self._recent.add(demand.pods)
        if self._recent.mix is not mix:
            self._estimator = Estimator(self._recent.mix)
            self._ratings.clear()
            self.epoch += 1

    def rate_nodes(self, request: Request, nodes: Nodes) -> Scores:
        if len(self._ratings) > min(_RATINGS_PER_NODE * len(nodes.snapshot), _MOST_RATINGS):
            self._ratings.clear()
        state_of = self._estimator.state_of
        if len(nodes) <= _FEW_NODES:
            return np.array(self._rate(request, [state_of(row) for row in nodes]))
        groups = nodes.group_rows(state_of)
        states = groups.values()
        ratings = np.zeros(len(groups.code_of))
        ratings[[groups.code_of[state] for state in states]] = self._rate(request, states)
        return ratings[groups.codes]

    def rate_cards(self, request: Request, row: NodeRow, gpus: list[GPU]) -> Scores:
        state, cards = self._estimator.state_of(row), [Card.of(gpu) for gpu in gpus]
        outcomes = [
            NodeState(state.free.after_slice(request, card), state.passes) for card in cards
        ]
        before, *after = self._estimator.usable([state, *outcomes]).tolist()
        costs = zip(after, cards, strict=True)
        return lower_is_better(
            [before - left + _TIE_BREAK * card.share_free for left, card in costs]
        )

    def _rate(self, request: Request, states: list[NodeState]) -> list[float]:
        if unknown := [state for state in states if (request, state) not in self._ratings]:
            self._estimate(request, unknown)
        return [self._ratings[request, state] for state in states]

    def _estimate(self, request: Request, states: list[NodeState]) -> None:
        """Rate each state by the best way to place the pod there, all in one measurement."""
        batch: list[NodeState] = []
        spans = {}
        for state in states:
            if outcomes := state.free.outcomes(request):
                spans[state] = len(batch), len(batch) + 1 + len(outcomes)
                batch += [state, *[NodeState(free, state.passes) for free in outcomes]]
            else:
                self._ratings[request, state] = 0.0
        usable = self._estimator.usable(batch).tolist() if batch else []
        for state, (start, end) in spans.items():
            before, *after = usable[start:end]
            cost = before - max(after) + _TIE_BREAK * state.free.gpus
            self._ratings[request, state] = 1 / (1 + cost)
