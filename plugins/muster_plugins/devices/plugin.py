"""The device plugin's hooks. A pod without claims costs each one test of a field."""

from collections import defaultdict
from functools import partial

import numpy as np

from muster.framework import (
    Arguments,
    Cause,
    Change,
    Depends,
    Framework,
    Mask,
    Nodes,
    Options,
    Plugin,
    Pod,
    Reason,
    Scope,
    parse_arguments,
)
from muster.model.resources import CLAIMED
from muster_plugins.devices import budgets
from muster_plugins.devices.amender import DeviceAmender
from muster_plugins.devices.entries import Amounts, DeviceClass, ResourceClaim
from muster_plugins.devices.grants import Want, Wants, wants_of
from muster_plugins.devices.kinds import KINDS
from muster_plugins.devices.placement import Elsewhere
from muster_plugins.devices.prices import PriceList, QuotaRule
from muster_plugins.devices.steps import add_steps
from muster_plugins.devices.writes import MOST_CONSUMERS


class _Options(Options, frozen=True):
    quota: tuple[QuotaRule, ...] = ()


class Devices(Plugin):
    by_template = True

    def __init__(self, arguments: Arguments) -> None:
        self._prices = PriceList(parse_arguments(arguments, _Options).quota)

    def on_plugin_init(self, framework: Framework) -> None:
        self._framework = framework
        for kind in KINDS:
            framework.add_kind(kind)
        add_steps(framework)
        framework.add_amender(partial(DeviceAmender, self._prices))
        framework.add_pre_predicate_fn(self._obstacle)
        # The search for victims asks only the predicates that read one row.
        framework.add_batch_predicate_fn(self._on_own_row, self._row_depends)
        framework.add_batch_predicate_fn(self._beside_other_rows, self._cluster_depends)
        nodes = Change.NODE_ADDED | Change.NODE_LABELS | Change.NODE_CAPACITY
        framework.wake_on(Change.POD_RELEASED | Change.PLUGIN_OBJECT | nodes)

    def on_cycle_end(self, framework: Framework) -> None:
        context = framework.context
        if not (refusal := context.refusal):
            return
        budgets.name_the_cause(context, refusal)
        # Muster makes no claim for a plain request, so it says how to reach such devices.
        for each in context.snapshot.catalog.of(DeviceClass).values():
            name, message = each.extended_resource, refusal.cause.message
            if name and f"Insufficient {name}" in message.replace(name + CLAIMED, ""):
                note = f"The devices of DeviceClass {each.key} are given only to ResourceClaims"
                context.amend(note=f"{note}, not to requests for {name}.")

    @property
    def _amender(self) -> DeviceAmender:
        amender = self._framework.context.snapshot.catalog.amender
        assert isinstance(amender, DeviceAmender)
        return amender

    def _obstacle(self, pod: Pod) -> Cause | None:
        if (needs := pod.shape.devices) is None:
            return None
        cause, wants = needs.obstacle, wants_of(pod) or Wants()
        for want in wants.claims:
            if want.shared and not cause:
                cause = self._contention(pod, want)
        cause = cause or budgets.why_not_join(pod, self._framework.context, self._amender)
        if wants.may_fail and not cause:
            cause = self._failure(pod, wants)
        if cause is None or cause.reason in (Reason.ERROR, Reason.WAITING_FOR_QUOTA):
            return cause
        message = f"Pod {pod} cannot have its devices: {cause.message}."
        return Cause(cause.reason, message, topic=cause.message)

    def _contention(self, pod: Pod, want: Want) -> Cause | None:
        """Why a member must leave a shared claim to other pods. The older member wins."""
        context, key = self._framework.context, want.shared
        if key not in (known := self._framework.cycle_state.setdefault(__name__, {})):
            claim = context.snapshot.catalog.of(ResourceClaim).get(key)
            planned = any(each.claim == key for c in context.preparing for each in c.pod.devices)
            bound = {uid for uid, user in self._amender.index.users(key).items() if user.node}
            known[key] = planned, bound | {e.uid for e in (claim.reserved_for if claim else ())}
        planned, consumers = known[key]
        if planned and not want.allocation:
            why = "is being allocated for another pod"
        elif pod.uid in consumers or len(consumers) < MOST_CONSUMERS:
            consumers.add(pod.uid)
            return None
        else:
            why = f"is in use by {MOST_CONSUMERS} pods, which is all that Kubernetes allows"
        return Cause(Reason.WAITING_FOR_DEVICES, f"claim {want.name} {why}")

    def _failure(self, pod: Pod, wants: Wants) -> Cause | None:
        """As in kube-scheduler, a selector that fails on a node open to the pod fails the pod."""
        framework, placer = self._framework, self._amender.placer
        known, snapshot = framework.cycle_state.setdefault(__name__, {}), framework.context.snapshot
        if pod.shape not in known:
            rows = framework.judge(pod).feasible(snapshot, Scope.NODE).nonzero()[0]
            refusals = (placer.refusal(wants, row, None) for row in Nodes(snapshot, rows))
            posed = placer.posed
            known[pod.shape] = next((e.reason for e in refusals if e and e.error), None)
            self._charge(len(rows), placer.posed - posed)
        return Cause(Reason.INVALID, known[pod.shape]) if known[pod.shape] else None

    def _budget(self, pod: Pod, wants: Wants) -> Amounts:
        return budgets.budget_of(pod, self._framework.context) if wants.varies else ()

    def _row_depends(self, pod: Pod) -> Depends | None:
        if pod.shape.devices is None or (wants := wants_of(pod)) is None:
            return None
        return Depends(Scope.ROW, (wants, self._budget(pod, wants)))

    def _cluster_depends(self, pod: Pod) -> Depends | None:
        if pod.shape.devices is None or not ((wants := wants_of(pod)) and wants.cross_node):
            return None
        return Depends(Scope.CLUSTER, wants, epoch=self._amender.index.wide_epoch)

    def _on_own_row(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        return self._refusals(pod, nodes, None)

    def _beside_other_rows(self, pod: Pod, nodes: Nodes) -> dict[str, Mask]:
        return self._refusals(pod, nodes, self._amender.placer.elsewhere(nodes.snapshot))

    def _refusals(self, pod: Pod, nodes: Nodes, elsewhere: Elsewhere | None) -> dict[str, Mask]:
        refused: dict[str, Mask] = defaultdict(lambda: np.zeros(len(nodes), np.bool_))
        wants, placer = wants_of(pod) or Wants(), self._amender.placer
        budget = () if elsewhere else self._budget(pod, wants)
        posed = placer.posed
        for at, row in enumerate(nodes):
            if refusal := placer.refusal(wants, row, elsewhere, budget):
                refused[refusal.reason][at] = True
        self._charge(len(nodes), placer.posed - posed)
        return refused

    def _charge(self, nodes: int, posed: int) -> None:
        """Each node on which selectors had to run is a step of the cycle's budget."""
        stopwatch = self._framework.stopwatch
        stopwatch.steps += posed
        stopwatch.load += nodes / 5 + posed
