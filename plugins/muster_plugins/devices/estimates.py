"""The least and the most that an unallocated claim can cost, on any of today's nodes.

A survey of all nodes runs while an event is handled, so each namespace gets only a few. Its other
claims get wider bounds from their classes, and their own selectors are left to the cycle.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muster.model import limits
from muster.model.resources import CLAIMED_GPU, Resources, add_to, largest, times, total
from muster_plugins.devices.allocator import candidates
from muster_plugins.devices.entries import Amounts, ClaimSpec, Device, DeviceToleration, Request
from muster_plugins.devices.needs import Needs, Shortage, consumed, needs_of
from muster_plugins.devices.supply import Reach, Supply

_MOST_UNUSED = 128
_ANY_TAINT = (DeviceToleration(operator="Exists"),)


class Estimate(NamedTuple):
    least: Amounts = ()
    most: Amounts = ()
    products: frozenset[str] = frozenset()
    wide: bool = False  # It could get a device that several nodes reach.
    may_fail: bool = False  # One of its selectors fails on some device.
    possible: bool = True


class _Survey:
    """One claim's estimate on each node. Nodes that are alike have equal ones."""

    def __init__(self, needs: Needs, supply: Supply, *, any_share: bool = False) -> None:
        self.users: set[str] = set()
        self._any_share = any_share  # Of a shareable device it may take nothing, or all.
        self._needs = needs
        self._supply = supply
        self._by_node: dict[str, Estimate] = {}
        self._distinct: dict[Estimate, int] = {}
        for name, reach in supply.reaches():
            self._put(name, reach)
        self.estimate = self._combined()

    def put_node(self, name: str, reach: Reach | None) -> bool:
        """Returns whether the estimate has changed."""
        self._put(name, reach)
        old, self.estimate = self.estimate, self._combined()
        return old != self.estimate

    def _put(self, name: str, reach: Reach | None) -> None:
        if old := self._by_node.pop(name, None):
            add_to(self._distinct, {old: 1}, -1)
        if reach:
            self._by_node[name] = self._on(reach)
            add_to(self._distinct, {self._by_node[name]: 1}, 1)

    def _combined(self) -> Estimate:
        possible = [each for each in self._distinct if each.possible]
        lows: list[Resources] = [dict(each.least) for each in possible]
        least = _smallest(lows) if lows else _guess(self._needs, self._supply)
        return Estimate(
            _amounts(least),
            _amounts(largest([least, *(dict(each.most) for each in possible)])),
            frozenset().union(*(each.products for each in possible)),
            any(each.wide for each in possible),
            any(each.may_fail for each in self._distinct),
        )

    def _on(self, reach: Reach) -> Estimate:
        if isinstance(problem := self._needs.on(reach.inventory), Shortage):
            return Estimate(may_fail=True, possible=False)
        may_fail = any(each.failing for options in problem.requests for each in options)
        least, most, products, wide = list[Resources](), list[Resources](), set[str](), False
        for options in candidates(self._needs, reach.inventory):
            repeated = [(r, _with_repeats(r, found)) for r, found in options]
            if not (met := [(r, found) for r, found in repeated if len(found) >= (r.count or 1)]):
                return Estimate(may_fail=may_fail, possible=False)
            bounds = [self._bounds(request, devices, products) for request, devices in met]
            least.append(_smallest([low for low, _ in bounds]))
            most.append(largest(high for _, high in bounds))
            wide |= any(d.id[:2] in reach.wide_pools for _, devices in met for d in devices)
        low, high = _amounts(total(least)), _amounts(total(most))
        return Estimate(low, high, frozenset(products), wide, may_fail)

    def _bounds(
        self, request: Request, devices: Sequence[Device], products: set[str]
    ) -> tuple[Resources, Resources]:
        costs: dict[str, list[int]] = {}
        for device in () if request.admin_access else devices:
            share = consumed(request, device) if device.shareable and not self._any_share else None
            if price := self._supply.price(device, share):
                costs.setdefault(price.resource, []).append(price.amount)
                if price.resource == CLAIMED_GPU:
                    products.add(price.product)
        count, low, high = request.count or len(devices), {}, {}
        for name, amounts in costs.items():
            ordered = [0] * (len(devices) - len(amounts)) + sorted(amounts)
            low[name], high[name] = sum(ordered[:count]), sum(ordered[-count:])
        if (request.count is None or self._any_share) and any(each.shareable for each in devices):
            return {}, high  # `All` passes over the devices that have no room for a share.
        return low, high


class _SurveyBudget:
    """Bounds the surveys that one namespace keeps in use, and how fast it starts new ones."""

    def __init__(self) -> None:
        self._debt = 0  # In estimates, each of which pays off one.
        self._sizes: dict[_Survey, int] = {}

    def in_use(self) -> int:
        self._sizes = {each: size for each, size in self._sizes.items() if each.users}
        return sum(self._sizes.values())

    def allows(self, size: int) -> bool:
        recent = self._debt / limits.ESTIMATES_PER_SURVEYED_REQUEST
        return max(recent, self.in_use()) + size <= limits.SURVEYED_REQUESTS

    def credit(self) -> None:
        self._debt = max(self._debt - 1, 0)

    def spend(self, survey: _Survey, size: int) -> None:
        self._debt += size * limits.ESTIMATES_PER_SURVEYED_REQUEST
        self._sizes[survey] = size


class Estimates:
    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._surveys: dict[object, _Survey] = {}
        self._of_user: dict[str, list[_Survey]] = {}
        self._budgets: dict[str, _SurveyBudget] = {}  # By namespace.
        self._prune_at = _MOST_UNUSED

    def of(self, needs: Needs, user: str, namespace: str) -> Estimate:
        """`user` is told of changes until it is forgotten."""
        key = needs.specs, *needs.classes.values()
        if budget := self._budgets.get(namespace):
            budget.credit()
        if (survey := self._surveys.get(key)) is None:
            budget = budget or _SurveyBudget()
            size = sum(len(spec.alternatives) for spec in needs.specs) or 1
            if not budget.allows(size):
                return self._by_classes(needs, user)
            survey = self._keep(key, _Survey(needs, self._supply))
            budget.spend(survey, size)
            self._budgets[namespace] = budget
        return self._read(survey, user)

    def forget(self, user: str) -> None:
        for survey in self._of_user.pop(user, ()):
            survey.users.discard(user)

    def put_node(self, name: str, reach: Reach | None) -> list[str]:
        """Returns the users whose estimates have changed."""
        changed = (each for each in self._surveys.values() if each.put_node(name, reach))
        return [user for each in changed for user in each.users]

    def _by_classes(self, needs: Needs, user: str) -> Estimate:
        """Bounds that hold whichever devices of their classes the requests select."""
        if needs.fault:
            guess = _amounts(_guess(needs, self._supply))
            return Estimate(guess, guess, may_fail=True)
        requests = (options for spec in needs.specs for options in spec.requests)
        bounds = [[self._by_class(needs, each, user) for each in options] for options in requests]
        every = [each for options in bounds for each in options]
        return Estimate(
            _amounts(total(_smallest([dict(e.least) for e in options]) for options in bounds)),
            _amounts(total(largest(dict(e.most) for e in options) for options in bounds)),
            frozenset().union(*(each.products for each in every)),
            any(each.wide for each in every),
            any(each.may_fail for each in every),
        )

    def _by_class(self, needs: Needs, request: Request, user: str) -> Estimate:
        def surveyed(count: int | None) -> Estimate:
            key = needs.classes[request.class_name], count
            if (survey := self._surveys.get(key)) is None:
                widest = Request("", request.class_name, count, tolerations=_ANY_TAINT)
                of_class = needs_of([ClaimSpec(((widest,),))], needs.classes.get)
                survey = self._keep(key, _Survey(of_class, self._supply, any_share=True))
            return self._read(survey, user)

        one = surveyed(1)
        may_fail = one.may_fail or bool(request.selectors)
        if request.admin_access:
            return Estimate(wide=one.wide, may_fail=may_fail)
        low, high = (times(dict(each), request.count or 1) for each in (one.least, one.most))
        if request.count is None:
            high = largest([high, dict(surveyed(None).most)])
        return Estimate(_amounts(low), _amounts(high), one.products, one.wide, may_fail)

    def _keep(self, key: object, survey: _Survey) -> _Survey:
        if len(self._surveys) >= self._prune_at:
            self._surveys = {key: each for key, each in self._surveys.items() if each.users}
            self._budgets = {name: each for name, each in self._budgets.items() if each.in_use()}
            self._prune_at = len(self._surveys) + _MOST_UNUSED
        self._surveys[key] = survey
        return survey

    def _read(self, survey: _Survey, user: str) -> Estimate:
        if user not in survey.users:
            survey.users.add(user)
            self._of_user.setdefault(user, []).append(survey)
        return survey.estimate


def together(amounts: Iterable[Amounts]) -> Amounts:
    return _amounts(total(map(dict, amounts)))


def _guess(needs: Needs, supply: Supply) -> Resources:
    """No node would do yet, as in a pool scaled to zero. Drivers name a class after them."""

    def guess(request: Request) -> Resources:
        price = None if request.admin_access else supply.prices.unseen(request.class_name)
        return {price.resource: price.amount * (request.count or 1)} if price else {}

    requests = (options for spec in needs.specs for options in spec.requests)
    return total(_smallest([*map(guess, options)]) for options in requests)


def _with_repeats(request: Request, devices: list[Device]) -> list[Device]:
    """A count may be met by several shares of one device."""
    return devices + [each for each in devices if each.shareable] * ((request.count or 1) - 1)


def _smallest(amounts: Sequence[Resources]) -> Resources:
    return {name: min(each.get(name, 0) for each in amounts) for name in amounts[0]}


def _amounts(resources: Resources) -> Amounts:
    return tuple(sorted(each for each in resources.items() if each[1]))
