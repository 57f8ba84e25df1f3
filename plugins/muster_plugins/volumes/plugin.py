"""The volume plugin's hooks. A pod without claims costs each one test of an empty tuple."""

from functools import cached_property

import numpy as np

from muster.framework import (
    BindContext,
    Cause,
    Change,
    CycleState,
    Depends,
    Framework,
    Mask,
    Nodes,
    Plugin,
    Pod,
    SchedulingContext,
    Scope,
)
from muster.model.storage import StorageEntry
from muster_plugins.volumes import simulated
from muster_plugins.volumes.assignment import Assignment
from muster_plugins.volumes.binding import EXTENSION, PodVolumes, pre_bind
from muster_plugins.volumes.kinds import KINDS
from muster_plugins.volumes.limits import Limits
from muster_plugins.volumes.needs import MemberClaims, Needs
from muster_plugins.volumes.reach import ReachCache, within
from muster_plugins.volumes.steps import add_steps
from muster_plugins.volumes.supply import Supply


class _Cycle:
    """Made when a cycle first meets a claim."""

    def __init__(self, context: SchedulingContext, reaches: ReachCache) -> None:
        self._snapshot = context.snapshot
        self._reaches = reaches
        self._supply = Supply(context.snapshot.catalog, context.preparing)
        self.members = MemberClaims(context, self._supply)
        self.limits = Limits(context.snapshot, self.members)
        # Keys leave out the names of claims. With the epoch beside them, gangs that were parked as
        # alike are told apart again once any claim has changed.
        self.storage_epoch = context.snapshot.catalog.epoch(StorageEntry)
        self.identity = object()

    @cached_property
    def assignment(self) -> Assignment:
        return Assignment(self._snapshot, self.members, self._supply, self._reaches)


class Volumes(Plugin):
    by_template = True

    def on_plugin_init(self, framework: Framework) -> None:
        self._framework = framework
        self._reaches = ReachCache()
        for kind in KINDS:
            framework.add_kind(kind)
        add_steps(framework)
        framework.add_simulated_creation_fn(simulated.ephemeral_claims)
        framework.add_simulated_start_fn(simulated.bind_at_start)
        framework.add_pre_predicate_fn(self._obstacle)
        framework.add_batch_predicate_fn(self._out_of_reach, self._reach_depends)
        framework.add_batch_predicate_fn(self._over_limit, self._limit_depends)
        framework.add_batch_predicate_fn(self._unsupplied, self._supply_depends)
        framework.add_pre_bind_fn(pre_bind)
        nodes = Change.NODE_ADDED | Change.NODE_LABELS
        framework.wake_on(Change.STORAGE | Change.POD_RELEASED | nodes)

    def setup_bind_context_extension(self, state: CycleState, context: BindContext) -> None:
        needs = self._needs(context.pod)
        if needs is None:
            return
        draft = self._framework.snapshot
        chosen = [self._cycle.assignment.choice(claim, draft) for claim in needs.open]
        context.steps += (choice.step for choice in chosen)
        row = draft.locate(context.node)
        assert row is not None
        choices = {choice.claim.key: choice for choice in (*needs.settled, *chosen)}
        context.extensions[EXTENSION] = PodVolumes(
            draft.row(row).node, tuple(needs.claims), choices
        )

    @property
    def _cycle(self) -> _Cycle:
        state = self._framework.cycle_state
        if EXTENSION not in state:
            state[EXTENSION] = _Cycle(self._framework.context, self._reaches)
        cycle: _Cycle = state[EXTENSION]
        return cycle

    def _needs(self, pod: Pod) -> Needs | None:
        return self._cycle.members.needs.get(pod.uid) if pod.shape.claims else None

    def _obstacle(self, pod: Pod) -> Cause | None:
        return self._cycle.members.obstacles.get(pod.uid) if pod.shape.claims else None

    def _reach_depends(self, pod: Pod) -> Depends | None:
        needs = self._needs(pod)
        if needs is None or not (needs.reach.clauses or needs.selected_nodes):
            return None
        key = needs.reach, needs.selected_nodes
        return Depends(Scope.NODE, key, epoch=self._cycle.storage_epoch)

    def _out_of_reach(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        needs = self._cycle.members.needs[pod.uid]
        reached, selected = within(needs.reach, nodes), np.ones(len(nodes), np.bool_)
        for name in needs.selected_nodes:
            selected &= nodes.rows == nodes.snapshot.locate(name)
        return {
            "node(s) didn't match PersistentVolume's node affinity": ~reached,
            "node(s) weren't the one that a volume is being provisioned for": reached & ~selected,
        }

    def _limit_depends(self, pod: Pod) -> Depends | None:
        needs = self._needs(pod)
        if needs is None or not (loads := self._cycle.limits.loads(needs.claims)):
            return None
        return Depends(Scope.ROW, loads, epoch=self._cycle.storage_epoch)

    def _over_limit(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        cycle, exceeded = self._cycle, np.zeros(len(nodes), np.bool_)
        for load in cycle.limits.loads(cycle.members.needs[pod.uid].claims):
            exceeded |= cycle.limits.exceeded(load, nodes)
        return {"node(s) exceed max volume count": exceeded}

    def _supply_depends(self, pod: Pod) -> Depends | None:
        needs = self._needs(pod)
        if needs is None or not needs.open:
            return None
        cycle = self._cycle
        wants = cycle.assignment.wants(needs.open)
        if any(map(cycle.assignment.is_contested, wants)):
            # What is on offer also depends on other plans, so no later cycle may reuse this.
            return Depends(Scope.CLUSTER, wants, epoch=cycle.identity)
        return Depends(Scope.NODE, wants, epoch=cycle.storage_epoch)

    def _unsupplied(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        assignment = self._cycle.assignment
        wants = assignment.wants(self._cycle.members.needs[pod.uid].open)
        supplied = assignment.feasible(wants, nodes.snapshot)[nodes.rows]
        return {"node(s) didn't find available persistent volumes to bind": ~supplied}
