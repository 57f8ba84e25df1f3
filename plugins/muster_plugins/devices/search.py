"""Chooses devices for a problem by backtracking, within a budget.

Alternatives are tried in order. Among devices, those that leave the node most usable go first.
"""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from muster.model import limits
from muster_plugins.devices.needs import MOST_RESULTS, Option, Problem, Shortage, fault
from muster_plugins.devices.pools import Layout, Use, members

Picks: TypeAlias = tuple[tuple[Option, int], ...]  # Each device, and the option that it is for.


class State(NamedTuple):
    left: tuple[int, ...]  # Of each counter.
    taken: int  # Those that only admin access can have.
    shared: int  # The shareable devices that are in use, and so have their counters already.
    starved: int  # Those whose counters have run out.
    touched: int  # The parts of the cards of which some part is in use.
    ruled_out: tuple[int, ...]  # By each constraint, given the picks.
    picks: Picks = ()


class SelectorFailedError(Exception):
    def __init__(self, option: Option) -> None:
        self.shortage: Shortage = fault(option.claim, option.failure)


class BudgetSpentError(Exception):
    pass


class Counters:
    """Which devices draw on each counter of a layout."""

    def __init__(self, layout: Layout) -> None:
        self._consumes = layout.consumes
        self._users: list[dict[int, int]] = [{} for _ in layout.limits]  # By amount.
        for device, usage in enumerate(layout.consumes):
            for counter, amount in usage:
                users = self._users[counter]
                users[amount] = users.get(amount, 0) | 1 << device
        cards: list[int] = []
        for users in self._users:
            if devices := sum(users.values()):
                joined = devices | sum(each for each in cards if each & devices)
                cards = [*(each for each in cards if not each & devices), joined]
        # For each device, all that counters connect it with: the parts of one card.
        self.card = {device: card for card in cards for device in members(card)}
        # How many devices each one rules out on an idle node.
        self.sizes = [
            self.starves(n, layout.limits).bit_count() for n in range(len(self._consumes))
        ]

    def starved(self, left: tuple[int, ...]) -> int:
        starved = 0
        for counter, users in enumerate(self._users):
            for amount, devices in users.items():
                if amount > left[counter]:
                    starved |= devices
        return starved

    def starves(self, device: int, left: tuple[int, ...]) -> int:
        """The devices that would lack counters once this one had its own."""
        starved = 0
        for counter, taken in self._consumes[device]:
            for amount, devices in self._users[counter].items():
                if amount > left[counter] - taken:
                    starved |= devices
        return starved


_counters = lru_cache(maxsize=64)(Counters)


class Search:
    def __init__(self, problem: Problem, use: Use, budget: int) -> None:
        self.problem = problem
        self.budget = budget
        self._counters = _counters(problem.layout)
        self._twins: dict[int, int] = {}
        left, touched = list(problem.layout.limits), use.shared
        for counter, amount in use.capacity:
            left[counter] -= amount
        for device in members(use.whole | use.shared):
            touched |= self._counters.card.get(device, 0)
            for counter, amount in problem.layout.consumes[device]:
                left[counter] -= amount
        starved = self._counters.starved(tuple(left))
        unruled = (0,) * len(problem.rules)
        self.start = State(tuple(left), use.whole, use.shared, starved, touched, unruled)

    def run(self) -> Picks | None:
        """Raises `SelectorFailedError` or `BudgetSpentError` if it cannot tell."""
        return self._meet(0, self.start)

    def count(self, option: Option) -> int:
        """How many devices the option needs. `All` leaves out those with no room for a share."""
        if option.request.count is not None:
            return option.request.count
        return (option.selected & ~self.full(option, self.start)).bit_count() or 1

    def full(self, option: Option, state: State) -> int:
        """The shareable devices that have too little capacity left for the option."""
        return sum(
            1 << device
            for device in members(option.selected & state.shared)
            if any(amount > state.left[counter] for counter, amount in option.shares[device])
        )

    def busy(self, option: Option, state: State) -> int:
        if not option.request.admin_access:
            return state.taken
        own = sum({1 << device for each, device in state.picks if each.claim == option.claim})
        return own & ~self.problem.layout.shareable

    def _available(self, option: Option, state: State) -> int:
        barred = self.busy(option, state) | state.starved & ~state.shared | self.full(option, state)
        for rule in option.rules:
            barred |= state.ruled_out[rule]
        return option.usable & ~barred

    def _meet(self, position: int, state: State) -> Picks | None:
        """Meet the requests from this position on."""
        requests = self.problem.requests
        if position == len(requests):
            return state.picks
        for options in requests[position + 1 :]:
            self._spend(len(options))
            if not any(
                each.failing or self.supply(each, self._available(each, state)) >= self.count(each)
                for each in options
            ):
                return None
        for option in requests[position]:
            if option.failing & ~self.busy(option, state):
                raise SelectorFailedError(option)
            count = self.count(option)
            in_claim = sum(each.claim == option.claim for each, _ in state.picks)
            if in_claim + count > MOST_RESULTS or len(state.picks) + count > limits.DEVICES.most:
                continue
            if (picks := self._pick(position, option, count, option.usable, state)) is not None:
                return picks
        return None

    def _pick(
        self, position: int, option: Option, count: int, among: int, state: State
    ) -> Picks | None:
        if not count:
            return self._meet(position + 1, state)
        among &= self._available(option, state)
        self._spend(1)
        bounds = [self.supply_under(rule, option, among) for rule in option.rules]
        if min([self.supply(option, among), *bounds]) < count:
            return None
        for device in self._in_order(option, among, state):
            if not among >> device & 1:
                continue
            rest = among & (~(1 << device) | self._repeatable(option))
            after = self._with(option, device, state)
            if (picks := self._pick(position, option, count - 1, rest, after)) is not None:
                return picks
            among ^= 1 << device
            # Admin access tells apart devices that are otherwise alike: some are taken.
            if not option.request.admin_access:
                among &= ~self._twins_of(device)
            if self.supply(option, among) < count:
                break
        return None

    def _repeatable(self, option: Option) -> int:
        """As in Kubernetes 1.34, a count may be met by several shares of one device."""
        return 0 if option.request.count is None else self.problem.layout.shareable

    def supply(self, option: Option, among: int) -> int:
        """A bound on the count that these devices can meet."""
        return MOST_RESULTS if among & self._repeatable(option) else among.bit_count()

    def supply_under(self, rule: int, option: Option, among: int) -> int:
        found = self.problem.rules[rule]
        self._spend(len(found.groups) // 16)
        sizes = [self.supply(option, group & among) for group in found.groups]
        return sum(map(bool, sizes)) if found.constraint.distinct else max(sizes, default=0)

    def _in_order(self, option: Option, among: int, state: State) -> list[int]:
        """Devices that are cut or shared already, then the smallest, in the tightest group."""
        counters = self._counters
        self._spend(among.bit_count() // 8 + (among & state.touched).bit_count())
        free = ~(state.taken | state.starved)
        rules = [self.problem.rules[each] for each in option.rules]
        groups = next((each.groups for each in rules if not each.constraint.distinct), ())
        peers = {n: (g & among).bit_count() for g in groups for n in members(g & among)}
        own = {device for each, device in state.picks if each is option}

        def loss(device: int) -> tuple[int, ...]:
            if device in own:
                return (3,)
            if state.shared >> device & 1:
                return 0, sum(state.left[counter] for counter, _ in option.shares[device])
            if state.touched >> device & 1:
                return 1, (counters.starves(device, state.left) & free).bit_count()
            return 2, counters.sizes[device], peers.get(device, 0)

        return sorted(members(among), key=loss)

    def _with(self, option: Option, device: int, state: State) -> State:
        layout, bit = self.problem.layout, 1 << device
        left, taken, shared, starved, touched, ruled_out, picks = state
        usage = option.shares[device] if layout.shareable & bit else ()
        if not shared & bit:
            usage += layout.consumes[device]
            starved |= self._counters.starves(device, left)
            touched |= self._counters.card.get(device, 0)
        if usage:
            amounts = list(left)
            for counter, amount in usage:
                amounts[counter] -= amount
            left = tuple(amounts)
        if layout.shareable & bit:
            shared |= bit
        else:
            taken |= bit
        barred = list(ruled_out)
        for number in option.rules:
            rule = self.problem.rules[number]
            group = next(each for each in rule.groups if each & bit)
            barred[number] |= group if rule.constraint.distinct else ~group
        picks += ((option, device),)
        return State(left, taken, shared, starved, touched, tuple(barred), picks)

    def _twins_of(self, device: int) -> int:
        """The devices that no request or constraint can tell from this one."""
        if device not in self._twins:
            problem, bit = self.problem, 1 << device
            consumes = problem.layout.consumes
            sets = [group for rule in problem.rules for group in rule.groups]
            sets += (s for each in problem.requests for o in each for s in (o.usable, o.selected))
            self._spend(len(sets) // 16 + len(consumes) // 16)
            twins = sum(1 << n for n, usage in enumerate(consumes) if usage == consumes[device])
            for each in sets:
                twins &= each if each & bit else ~each
            shareable = problem.layout.shareable
            self._twins[device] = bit if shareable & bit else twins & ~shareable
        return self._twins[device]

    def _spend(self, steps: int) -> None:
        self.budget -= steps
        if self.budget < 0:
            raise BudgetSpentError
