"""Says which class, selector or constraint leaves too few devices."""

from collections.abc import Iterator

from msgspec import structs

from muster.model.errors import counted, listed
from muster_plugins.devices.needs import MOST_RESULTS, Option, Problem, Shortage
from muster_plugins.devices.pools import Use
from muster_plugins.devices.search import BudgetSpentError, Search, SelectorFailedError


def evident(search: Search) -> Shortage | None:
    """A shortage that counting shows, with no search."""
    for options in search.problem.requests:
        if any(each.failing & ~search.busy(each, search.start) for each in options):
            return None  # The search decides whether that selector is ever needed.
        found = [shortage for each in options if (shortage := _of_option(search, each))]
        if len(found) == len(options):
            text, key = "; ".join(s.text for s in found), "; ".join(s.key for s in found)
            return Shortage(options[0].claim, text, key)
    return _of_rivals(search)


def after_search(problem: Problem, use: Use, budget: int) -> Shortage:
    """Why requests that each have enough devices cannot be met together."""
    for number, rule in enumerate(problem.rules):
        if _solvable(_without(problem, number), use, budget // len(problem.rules)):
            text = f"no set of free devices satisfies {rule.constraint}"
            return Shortage(rule.claim, text, text)
    first = [options[0] for options in problem.requests]
    why = "counters or capacity" if problem.layout.limits else "free devices"
    text = f"too few {why} are left for {_named(first)}"
    if problem.rules:
        text += f" under {listed([str(each.constraint) for each in problem.rules])}"
    return Shortage(first[-1].claim, text, text)


def _of_option(search: Search, option: Option) -> Shortage | None:
    count, name = search.count(option), option.request.name
    if count > MOST_RESULTS:
        text = f"request {name} needs {count} devices, and a claim holds {MOST_RESULTS}"
        return Shortage(option.claim, text, text)
    for label, left in _narrowing(search, option):
        if left < count:
            text = f"request {name} needs {counted(count, 'device')}, and {label} leaves {left}"
            return Shortage(option.claim, text, f"{name}: {label}")
    return None


def _narrowing(search: Search, option: Option) -> Iterator[tuple[str, int]]:
    """Each thing that rules devices out, and how many are left after it."""
    state = search.start
    for label, devices in option.filters:
        yield label, search.supply(option, devices)
    free = option.usable & ~search.busy(option, state)
    yield "use by other claims", search.supply(option, free)
    free &= ~search.full(option, state)
    yield "the capacity that other claims consume", search.supply(option, free)
    free &= ~state.starved | state.shared
    yield "the use of shared counters", search.supply(option, free)
    for rule in option.rules:
        yield str(search.problem.rules[rule].constraint), search.supply_under(rule, option, free)


def _of_rivals(search: Search) -> Shortage | None:
    """Requests that can only draw on the same few devices."""
    shareable = search.problem.layout.shareable
    fixed = [options[0] for options in search.problem.requests if len(options) == 1]
    fixed = [o for o in fixed if not (o.request.admin_access or o.usable & shareable)]
    for free in dict.fromkeys(each.usable & ~search.start.taken for each in fixed):
        rivals = [each for each in fixed if not each.usable & ~search.start.taken & ~free]
        if (count := sum(map(search.count, rivals))) > free.bit_count():
            key = f"{_named(rivals)} need {count} devices together"
            return Shortage(rivals[-1].claim, f"{key}, and can have {free.bit_count()}", key)
    return None


def _named(options: list[Option]) -> str:
    names = list(dict.fromkeys(each.request.name.partition("/")[0] for each in options))
    whose = "" if options[0].claim == options[-1].claim else " of the pod's claims"
    return f"request{'s' * (len(options) > 1)} {listed(names)}{whose}"


def _without(problem: Problem, rule: int) -> Problem:
    def freed(option: Option) -> Option:
        return structs.replace(option, rules=tuple(each for each in option.rules if each != rule))

    requests = tuple(tuple(map(freed, options)) for options in problem.requests)
    return structs.replace(problem, requests=requests)


def _solvable(problem: Problem, use: Use, budget: int) -> bool:
    try:
        return Search(problem, use, budget).run() is not None
    except (BudgetSpentError, SelectorFailedError):
        return False
