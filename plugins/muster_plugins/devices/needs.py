"""A pod's unallocated claims, and what they come to on one node, in that node's numbers."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache

from msgspec import Struct

from muster.model import limits
from muster.model.errors import InputError, quoted
from muster.model.nodes import Node
from muster_plugins.devices.entries import (
    Amounts,
    ClaimSpec,
    Constraint,
    Device,
    DeviceClass,
    Request,
)
from muster_plugins.devices.likeness import Reads, alike, interned, view_of
from muster_plugins.devices.pools import Inventory, Layout, Usage, members
from muster_plugins.devices.selectors import Allowance, Selector, compiled

MOST_RESULTS = 32  # The API's limit for one claim.
_MOST_PROBLEMS = 8192
_NO_DEVICES = Inventory(Node("", {}), ())


class Shortage(Struct, frozen=True):
    """Why claims cannot be allocated on a node. It names no node, so equal ones can be counted."""

    claim: int  # The position of the claim.
    text: str  # To follow the claim's name and a colon.
    key: str  # Unlike the text, it has no figure that changes as devices come free.
    error: bool = False  # The claim or its class is at fault, so the pod fails on every node.


def fault(claim: int, text: str) -> Shortage:
    return Shortage(claim, text, text, error=True)


class Rule(Struct, frozen=True):
    """A constraint, with the devices that have each value of its attribute."""

    claim: int
    constraint: Constraint
    groups: tuple[int, ...]


class Option(Struct, frozen=True):
    """One way to meet a request."""

    claim: int
    request: Request
    filters: tuple[tuple[str, int], ...]  # Each thing that rules devices out, and those it leaves.
    selected: int  # What `All` asks for.
    rules: tuple[int, ...]
    shares: tuple[Usage, ...]  # What it would take of each device, if any is shareable.
    failing: int = 0  # The devices on which a selector fails, and how.
    failure: str = ""

    @property
    def usable(self) -> int:
        return self.filters[-1][1]


class Problem(Struct, frozen=True, cache_hash=True):
    """Identical nodes pose equal problems, so they share one search."""

    layout: Layout
    requests: tuple[tuple[Option, ...], ...]
    rules: tuple[Rule, ...]


class Needs:
    """Pods with equal claims share one of these, which `needs_of` hands out."""

    def __init__(self, specs: tuple[ClaimSpec, ...], classes: tuple[DeviceClass, ...]) -> None:
        self.specs = specs
        self.classes = {each.key: each for each in classes}
        self.abandoned_searches = 0
        self.posed = 0  # On how many nodes it has been worked out, and not found in the cache.
        self._allowance = Allowance()
        self._selectors: dict[str, Selector] = {}
        self._problems: dict[Hashable, Problem] = {}  # By the view of a node.
        self.fault = self._check()  # What rules out every node.
        paths = {path for each in self._selectors.values() for path in each.reads}
        constrained = {each.attribute for spec in specs for each in spec.constraints}
        self._reads = Reads(tuple(sorted(paths)), tuple(sorted(constrained)))

    def _check(self) -> Shortage | None:
        requests = characters = 0
        for claim, spec in enumerate(self.specs):
            try:
                if spec.problem:
                    raise InputError(f"it has {spec.problem}")
                least = sum(min(each.count or 1 for each in options) for options in spec.requests)
                if least > MOST_RESULTS:
                    raise InputError(f"it needs {least} devices, and a claim holds {MOST_RESULTS}")
                requests += len(spec.alternatives) + len(spec.constraints)
                limits.DEVICE_REQUESTS.check(requests)
                for request in spec.alternatives:
                    for label, expression in self._expressions(request):
                        if expression not in self._selectors:
                            limits.SELECTOR_TEXT.check(characters := characters + len(expression))
                            if isinstance(selector := compiled(expression), str):
                                raise InputError(f"{label} cannot be used: {selector}")
                            self._selectors[expression] = selector
            except InputError as error:
                return fault(claim, str(error))
        return None

    def _expressions(self, request: Request) -> list[tuple[str, str]]:
        """The selectors that a device must pass, each with its name in messages."""
        if (found := self.classes.get(request.class_name)) is None:
            raise InputError(f"DeviceClass {quoted(request.class_name)} does not exist")
        if found.problem:
            raise InputError(f"DeviceClass {found.key} has {found.problem}")
        of_class = [(f"class {found.key}", each) for each in found.selectors]
        return of_class + [(f"selector {quoted(each)}", each) for each in request.selectors]

    def on(self, inventory: Inventory) -> Problem | Shortage:
        if self.fault:
            return self.fault
        if (problem := self._problems.get(inventory.views.get(self._reads))) is not None:
            return problem
        self._allowance.credit(len(inventory.devices))
        try:
            if not any(self._may_select(each, inventory) for each in self.classes.values()):
                inventory = _NO_DEVICES
            if (view := view_of(inventory, self._reads)) not in self._problems:
                if len(self._problems) >= _MOST_PROBLEMS:
                    self._problems.clear()
                self.posed += 1
                self._problems[view] = interned(self._pose(inventory))
        except limits.LimitError as error:
            self.fault = fault(0, str(error))
            return self.fault
        return self._problems[view]

    def _may_select(self, of_class: DeviceClass, inventory: Inventory) -> bool:
        """A quick test by the first selector, which spares the nodes of other drivers."""
        if not of_class.selectors:
            return True
        verdicts = self._verdicts(of_class.selectors[0], inventory, -1)
        return any(verdict is not False for _, verdict in verdicts)

    def _verdicts(
        self, expression: str, inventory: Inventory, among: int
    ) -> Iterator[tuple[int, bool | str]]:
        selector, spend = self._selectors[expression], self._allowance.spend
        for group in alike(inventory, selector.reads):
            if group := group & among:
                yield group, selector.verdict(inventory.devices[group.bit_length() - 1], spend)

    def _pose(self, inventory: Inventory) -> Problem:
        rules: list[Rule] = []
        requests = []
        for claim, spec in enumerate(self.specs):
            rules += (Rule(claim, c, inventory.groups(c.attribute)) for c in spec.constraints)
            for options in spec.requests:
                requests.append(tuple(self._option(claim, o, rules, inventory) for o in options))
        return Problem(inventory.layout, tuple(requests), tuple(rules))

    def _option(
        self, claim: int, request: Request, rules: list[Rule], inventory: Inventory
    ) -> Option:
        devices = inventory.devices
        left = (1 << len(devices)) - 1
        filters = [(f"class {request.class_name}", left)]

        def keep(label: str, passing: int) -> None:
            nonlocal left
            if left & ~passing:
                left &= passing
                filters.append((label, left))

        failing, failure = 0, ""
        for label, expression in self._expressions(request):
            passing = 0
            for group, verdict in self._verdicts(expression, inventory, left):
                if not isinstance(verdict, str):
                    passing |= group * verdict
                elif group := inventory.where(lambda each: not each.problem, group):
                    failing |= group
                    driver, _, name = devices[next(members(group))].id
                    failure = failure or f"{label} fails on device {name} of {driver}: {verdict}"
            keep(label, passing)
        if request.capacity:
            fitting = inventory.where(lambda each: consumed(request, each) is not None, left)
            keep(f"the request for {', '.join(dict(request.capacity))}", fitting)
        selected = left
        for number in members(left):
            if left >> number & 1 and (obstacle := _obstacle(request, devices[number])):
                others = (n for n in members(left) if _obstacle(request, devices[n]) != obstacle)
                keep(obstacle, sum(1 << n for n in others))
        if request.count is None and inventory.problem:
            keep(inventory.problem, 0)
        own = [
            number
            for number, rule in enumerate(rules)
            if rule.claim == claim and request.is_among(rule.constraint.requests)
        ]
        for number in own:
            keep(str(rules[number].constraint), sum(rules[number].groups))
        shares: list[Usage] = [()] * len(devices) if selected & inventory.layout.shareable else []
        for number in members(selected & inventory.layout.shareable):
            amounts = consumed(request, devices[number]) or ()
            shares[number] = tuple((inventory.capacity_counters[number, c], n) for c, n in amounts)
        return Option(
            claim, request, tuple(filters), selected, tuple(own), tuple(shares), failing, failure
        )


def needs_of(specs: Iterable[ClaimSpec], classes: Callable[[str], DeviceClass | None]) -> Needs:
    """Ask again when a class changes. The answer is the same object for as long as none has."""
    specs = tuple(specs)
    names = dict.fromkeys(request.class_name for spec in specs for request in spec.alternatives)
    return _known.needs(specs, tuple(found for name in names if (found := classes(name))))


def consumed(request: Request, device: Device) -> Amounts | None:
    """What the request would take of the device's capacities, or None if it has too little."""
    wanted = dict(request.capacity)
    if not wanted.keys() <= device.capacity.keys():
        return None
    amounts = []
    for name in sorted(device.capacity):
        if (amount := device.capacity[name].consumed_by(wanted.get(name))) is None:
            return None
        amounts.append((name, amount))
    return tuple(amounts)


class _Known(threading.local):
    """A `Needs` keeps its costs and faults, which a leader's copy of the cluster must not touch."""

    def __init__(self) -> None:
        self.needs = lru_cache(maxsize=256)(Needs)


_known = _Known()


def _obstacle(request: Request, device: Device) -> str:
    if device.problem:
        return f"skipping devices with {device.problem}" + "," * ("," in device.problem)
    for taint in device.taints:
        if not any(each.tolerates(taint) for each in request.tolerations):
            return f"the taint {taint.key}"
    return ""
