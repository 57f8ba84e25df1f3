"""Reads each pod's claims into its requests, and says which pods and nodes a change concerns."""

from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from msgspec import structs

from muster.framework import (
    BindContext,
    Catalog,
    Cause,
    Entry,
    NodeRow,
    Outdated,
    Pod,
    Reason,
    Snapshot,
    Step,
    amended,
)
from muster.model.devices import DeviceClaim, DeviceNeeds, Grant
from muster.model.errors import quoted
from muster.model.nodes import Node
from muster.model.resources import total
from muster_plugins.devices.claims import ClaimIndex, User, key_of
from muster_plugins.devices.entries import (
    FINALIZER,
    Amounts,
    DeviceClass,
    DeviceTaintRule,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
)
from muster_plugins.devices.estimates import Estimate, Estimates, together
from muster_plugins.devices.grants import Held, Want, Wants, granted, held_by, share_of
from muster_plugins.devices.kinds import unreadable
from muster_plugins.devices.needs import needs_of
from muster_plugins.devices.placement import Placer
from muster_plugins.devices.prices import Price, PriceList, amounts_of
from muster_plugins.devices.supply import Supply, pools_of, reach_of
from muster_plugins.devices.views import DeviceViews
from muster_plugins.devices.writes import Writes

_References: TypeAlias = list[tuple[DeviceClaim, str | None]]  # Each with its claim's key.

_TEMPLATES = ""  # In place of a UID, for all the pods that do not exist yet.


class DeviceAmender:
    def __init__(self, prices: PriceList, catalog: Catalog) -> None:
        self.supply = Supply(catalog, prices)
        self.index = ClaimIndex(catalog, self.supply)
        self.placer = Placer(self.supply, self.index)
        self.views = DeviceViews(catalog, self.supply, self.index)
        self._catalog = catalog
        self._claims = catalog.of(ResourceClaim)
        self._classes = catalog.of(DeviceClass)
        self._estimates = Estimates(self.supply)
        self._writes = Writes(catalog, self.supply, self.index)
        self._unreadable = ""
        self._unbound_are_outdated = False
        self._without_claim: set[str] = set()  # The pods that are priced by a template.
        self._named_by_templates: set[str] = set()  # The keys of claims.

    def put_entry(self, old: Entry | None, new: Entry | None) -> None:
        outdated, entry = self.index.outdated, new or old
        if isinstance(entry, ResourceClaim):
            claim = self._claims.get(entry.key)
            self._writes.put_claim(entry.key, claim)
            self.index.put_claim(entry.key, old if isinstance(old, ResourceClaim) else None, claim)
            outdated.templates |= entry.key in self._named_by_templates
            for each in (old, claim):
                found = each.allocation if isinstance(each, ResourceClaim) else None
                if found and not self.supply.is_published(found):
                    names = filter(None, map(self.supply.node_of, pools_of(found)))
                    outdated.nodes |= dict.fromkeys(names)
        elif isinstance(old, ResourceSlice | None) and isinstance(new, ResourceSlice | None):
            self.supply.put_slice(old, new)
        elif isinstance(entry, ResourceClaimTemplate):
            outdated.pods |= dict.fromkeys(self._without_claim)
            outdated.templates = True
        elif isinstance(entry, DeviceClass):
            self._unbound_are_outdated = True
            for rule in self._catalog.of(DeviceTaintRule).values():
                if rule.class_name == entry.key:
                    self.supply.note_taint_rule(rule)
        elif isinstance(entry, DeviceTaintRule):
            for version in (old, new):
                if isinstance(version, DeviceTaintRule):
                    self.supply.note_taint_rule(version)
        else:
            before, self._unreadable = self._unreadable, unreadable(self._catalog)
            self._unbound_are_outdated |= before != self._unreadable

    def put_node(self, name: str, node: Node | None) -> Node | None:
        old = self.supply.nodes.get(name)
        node = self.supply.put_node(name, node)
        if (devices := node.devices if node else None) is not old:
            users = self._estimates.put_node(name, reach_of(node) if devices else None)
            self.index.outdated.pods |= dict.fromkeys(users)
            self.index.outdated.templates |= _TEMPLATES in users
        # A pod on a card that the driver has withdrawn must not count against the healthy ones.
        allocated = self.index.allocated_in(reach_of(node).own_pools)
        if node and allocated and (gone := self.supply.withdrawn(allocated.values())):
            return structs.replace(node, allocatable=total([node.allocatable, dict(gone)]))
        return node

    def take_outdated(self) -> Outdated | None:
        outdated, (pools, nodes) = self.index.outdated, self.supply.rebuild()
        outdated.nodes = dict.fromkeys(sorted(nodes := nodes.union(outdated.nodes)))
        self.index.outdate_users(self.index.allocated_in(pools))
        if self._unbound_are_outdated:
            outdated.pods |= dict.fromkeys(self.index.unbound())
            outdated.templates, self._unbound_are_outdated = True, False
        if not (outdated.pods or nodes or outdated.rows or outdated.templates or outdated.change):
            return None
        if outdated.templates:  # The state now asks for each of them again.
            self._estimates.forget(_TEMPLATES)
            self._named_by_templates.clear()
        self.index.outdated = Outdated()
        return outdated

    def put_pod(self, pod: Pod, planned: Sequence[Grant]) -> Pod:
        references = list(_distinct(pod))
        keys = tuple([key for _, key in references if key])
        self._forget(pod.uid)
        self.index.put_pod(pod.uid, keys, User(pod.node, bool(pod.node and pod.placement)))
        if pod.node:
            return self._bound(pod, references, {each.claim: each for each in held_by(planned)})
        return self._unbound(pod, references, pod.uid)

    def remove_pod(self, uid: str) -> None:
        self._forget(uid)
        self.index.remove_pod(uid)

    def template(self, pod: Pod) -> Pod:
        named = [(each, key if each.resource_claim_name else None) for each, key in _distinct(pod)]
        self._named_by_templates.update(key for _, key in named if key)
        return self._unbound(pod, named, _TEMPLATES)

    def candidates(self, pod: Pod) -> Sequence[int]:
        return self.placer.candidates(pod)

    def choose(self, pod: Pod, row: NodeRow, draft: Snapshot | None) -> Pod | None:
        return self.placer.choose(pod, row, draft)

    def prepare(self, contexts: Collection[BindContext], now: float) -> Cause | Sequence[Step]:
        return self._writes.prepare(contexts, now)

    def release(self, pods: Collection[Pod], cause: Cause) -> Sequence[Step]:
        return self._writes.release(pods, cause)

    def _forget(self, uid: str) -> None:
        self._estimates.forget(uid)
        self._without_claim.discard(uid)

    def _bound(self, pod: Pod, references: _References, planned: dict[str, Held]) -> Pod:
        """A bound pod wants what its replacement would, since `consolidate` places that."""
        paid, wants, supply = list[tuple[Held, Sequence[Price]]](), [], self.supply
        unreserved = None
        for reference, key in references:
            claim, held = self._claims.get(key or ""), planned.get(key or "")
            if claim and (key in self._writes.releasing or not _is_reserved(claim, pod)):
                unreserved = _cause(Reason.WAITING_FOR_DEVICES, reference, "is not reserved for it")
            if claim and (found := claim.allocation):
                # A driver that restarts withdraws its slices for a while.
                known = held and held.allocation.results == found.results
                if not known or supply.is_published(found):
                    named, wide = bool(reference.resource_claim_name), supply.is_wide(found)
                    prices = supply.bill(found)
                    held = Held(claim.key, claim.spec, found, prices, named, wide)
            if held is None:
                continue
            payers, share = self.index.payers(held.claim), list[Price]()
            if pod.uid in payers:
                share += share_of(held.prices, payers.index(pod.uid), len(payers))
            paid.append((held, share))
            shared = (held.allocation, held.claim, True) if len(payers) > 1 else ()
            wants.append(Want(reference.name, held.spec, *shared))
        cross_node = any(held.wide for held, _ in paid)
        details = Wants(tuple(wants), self._classes_of(wants), cross_node, varies=True)
        return granted(pod, DeviceNeeds(details, unreserved), paid)

    def _unbound(self, pod: Pod, references: _References, user: str) -> Pod:
        wants, estimates, obstacle, allocated = list[Want](), list[Estimate](), None, False
        own, shared = list[Estimate](), list[tuple[str, Amounts]]()
        for reference, key in references:
            claim = self._claims.get(key or "")
            if user and (why := self._why_not(pod, reference, claim)):
                obstacle = obstacle or _cause(Reason.WAITING_FOR_DEVICES, reference, why)
            if (want := self._want(pod, reference, claim, user)) is None:
                continue
            estimate, fault = self._estimate(want, reference, user, pod.namespace)
            obstacle = obstacle or fault
            wants.append(want)
            estimates.append(estimate)
            if not want.shared:
                own.append(estimate)
            elif not want.paid:
                shared.append((want.shared, estimate.least))
            if user and claim and claim.allocation:
                unused = FINALIZER in claim.finalizers and not claim.reserved_for
                allocated |= unused or _is_reserved(claim, pod)
        if self._unreadable:
            obstacle = Cause(Reason.UNSUPPORTED, self._unreadable)
        shares_unallocated = any(w.shared and not w.allocation for w in wants)
        cross_node = shares_unallocated or any(each.wide for each in estimates)
        varies = bool(shared) or any(each.least != each.most for each in own)
        may_fail = any(each.may_fail for each in estimates)
        needs = DeviceNeeds(
            Wants(tuple(wants), self._classes_of(wants), cross_node, varies, may_fail),
            obstacle,
            together(each.most for each in own),
            tuple(shared),
            frozenset().union(*(each.products for each in estimates)),
            allocated,
        )
        return amended(pod, needs, together(each.least for each in own))

    def _why_not(self, pod: Pod, reference: DeviceClaim, claim: ResourceClaim | None) -> str:
        if claim is None:
            if name := reference.resource_claim_name:
                return f"names the ResourceClaim {quoted(name)}, which does not exist"
            if self._template(pod, reference) or key_of(pod, reference):
                return "has not been created from its template yet"
            name = reference.resource_claim_template_name or ""
            return f"names the ResourceClaimTemplate {quoted(name)}, which does not exist"
        if claim.terminating:
            return "is being deleted"
        if not reference.resource_claim_name and claim.controller_uid != pod.uid:
            return f"is the ResourceClaim {claim.key}, which was not created for that pod"
        if claim.key in self._writes.releasing or claim.key in self.index.leaving:
            return "is being released"
        return ""

    def _template(self, pod: Pod, reference: DeviceClaim) -> ResourceClaimTemplate | None:
        key = f"{pod.namespace}/{reference.resource_claim_template_name}"
        return self._catalog.of(ResourceClaimTemplate).get(key)

    def _want(
        self, pod: Pod, reference: DeviceClaim, claim: ResourceClaim | None, user: str
    ) -> Want | None:
        if claim is None:
            if reference.resource_claim_name:
                return None
            if user:
                self._without_claim.add(user)
            template = self._template(pod, reference)
            return Want(reference.name, template.spec) if template else None
        if user and len(self.index.users(claim.key)) == 1:
            return Want(reference.name, claim.spec, claim.allocation)
        paid = bool(claim.allocation and self.index.payers(claim.key))
        return Want(reference.name, claim.spec, claim.allocation, claim.key, paid)

    def _estimate(
        self, want: Want, reference: DeviceClaim, user: str, namespace: str
    ) -> tuple[Estimate, Cause | None]:
        if found := want.allocation:
            prices = self.supply.bill(found)
            amounts, products = amounts_of(prices), frozenset(e.product for e in prices if e.gpu)
            why = found.problem and f"has devices with {found.problem}"
            cause = _cause(Reason.UNSUPPORTED, reference, why) if why else None
            return Estimate(amounts, amounts, products), cause
        needs = needs_of([want.spec], self._classes.get)
        estimate = self._estimates.of(needs, user, namespace)
        if needs.fault is None:
            return estimate, None
        named = (each.class_name for each in want.spec.alternatives)
        if not all(map(self._classes.get, named)):
            reason = Reason.WAITING_FOR_DEVICES
        else:
            reason = Reason.UNSUPPORTED if want.spec.problem else Reason.INVALID
        return estimate, _cause(reason, reference, f"cannot be allocated: {needs.fault.text}")

    def _classes_of(self, wants: Sequence[Want]) -> tuple[DeviceClass, ...]:
        names = {e.class_name: 0 for w in wants for e in w.spec.alternatives}
        return tuple(filter(None, map(self._classes.get, names)))


def _distinct(pod: Pod) -> Iterator[tuple[DeviceClaim, str | None]]:
    """A pod's claims with their keys, each once, without those that its status says need none."""
    seen = set[str | None]()
    for each in pod.shape.device_claims:
        key = key_of(pod, each)
        if key not in seen if key else each.name not in (pod.generated_claims or ()):
            seen.add(key)
            yield each, key


def _is_reserved(claim: ResourceClaim, pod: Pod) -> bool:
    return any(each.uid == pod.uid for each in claim.reserved_for)


def _cause(reason: Reason, reference: DeviceClaim, why: str) -> Cause:
    return Cause(reason, f"claim {reference.name} {why}")
