"""The default strategy: put a pod where it costs the least of what later pods could use."""

from operator import attrgetter

import numpy as np

from muster.framework import NodeRow, Nodes, SchedulingContext, Scores
from muster.model.gpus import GPU
from muster_plugins.packing.mix import Arrivals
from muster_plugins.packing.room import Card, Need
from muster_plugins.packing.strategies import Strategy, lower_is_better
from muster_plugins.packing.usable import Gauge, Site

# The cost of each free GPU on a node. It only breaks ties, towards the fuller node or card, which
# leaves whole nodes for big pods that have not been seen yet.
_TIE_BREAK = 1e-6
_REMEMBERED_RATINGS = 20_000
# Up to this many nodes, looking at each is cheaper than grouping the whole cluster.
_FEW_NODES = 8


class KeepUsable(Strategy):
    reads_need = True

    def __init__(self) -> None:
        self._arrivals = Arrivals()
        self._gauge = Gauge(self._arrivals.mix)
        self._ratings: dict[tuple[Need, Site], float] = {}
        self._fresh = True

    def learn(self, context: SchedulingContext) -> None:
        mix = self._arrivals.mix
        if self._fresh:  # After a restart, the pods on the nodes are the only history there is.
            self._fresh = False
            placed = (pod for row in context.snapshot.nodes for pod in row.pods)
            self._arrivals.add(sorted(placed, key=attrgetter("created")))
        for demand in context.demands:
            self._arrivals.add(demand.pods)
        if self._arrivals.mix is not mix:
            self._gauge = Gauge(self._arrivals.mix)
            self._ratings.clear()
            self.epoch += 1

    def rate_nodes(self, need: Need, nodes: Nodes) -> Scores:
        survey = self._gauge.survey
        if len(nodes) <= _FEW_NODES:
            return np.array(self._rate(need, [survey(row) for row in nodes]))
        groups = nodes.group_rows(survey)
        sites = groups.values()
        ratings = np.zeros(len(groups.code_of))
        ratings[[groups.code_of[site] for site in sites]] = self._rate(need, sites)
        return ratings[groups.codes]

    def rate_cards(self, need: Need, row: NodeRow, gpus: list[GPU]) -> Scores:
        site, cards = self._gauge.survey(row), [Card.of(gpu) for gpu in gpus]
        outcomes = [Site(site.room.after_slice(need, card), site.access) for card in cards]
        before, *after = self._gauge.usable([site, *outcomes]).tolist()
        costs = zip(after, cards, strict=True)
        return lower_is_better(
            [before - left + _TIE_BREAK * card.share_free for left, card in costs]
        )

    def _rate(self, need: Need, sites: list[Site]) -> list[float]:
        if len(self._ratings) > _REMEMBERED_RATINGS:
            self._ratings.clear()
        if unknown := [site for site in sites if (need, site) not in self._ratings]:
            self._work_out(need, unknown)
        return [self._ratings[need, site] for site in sites]

    def _work_out(self, need: Need, sites: list[Site]) -> None:
        """Rate each site by the best way to place the pod there, all in one measurement."""
        batch: list[Site] = []
        spans = {}
        for site in sites:
            if outcomes := site.room.outcomes(need):
                spans[site] = len(batch), len(batch) + 1 + len(outcomes)
                batch += [site, *[Site(room, site.access) for room in outcomes]]
            else:
                self._ratings[need, site] = 0.0
        usable = self._gauge.usable(batch).tolist() if batch else []
        for site, (start, end) in spans.items():
            before, *after = usable[start:end]
            cost = before - max(after) + _TIE_BREAK * site.room.gpus
            self._ratings[need, site] = 1 / (1 + cost)
