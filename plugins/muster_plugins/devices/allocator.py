"""Allocates a pod's claims on one node. It knows nothing of rows, drafts or quota.

needs = needs_of(specs, classes)           # Shared by pods with equal claims.
inventory = Inventory(node, pools)         # Kept until the node or a pool changes.
taken = Taken().plus(allocations_by_claim)
allocate(needs, inventory, taken)          # One allocation for each spec, or a Shortage.
"""

from muster.model import limits
from muster.model.selectors import NodeTerm
from muster_plugins.devices import shortages
from muster_plugins.devices.entries import (
    Allocation,
    ClaimSpec,
    Config,
    Device,
    NodeSelection,
    Request,
    Result,
    Taken,
)
from muster_plugins.devices.needs import Needs, Problem, Shortage, consumed
from muster_plugins.devices.pools import Inventory, Use, members
from muster_plugins.devices.search import BudgetSpentError, Picks, Search, SelectorFailedError

# Claims that have spent the whole budget this often get a tenth of it on further nodes.
_FULL_SEARCHES = 8
_MOST_SOLVED = 8192
_solved: dict[tuple[Problem, Use], Picks | Shortage] = {}


def shortage(needs: Needs, inventory: Inventory, taken: Taken) -> Shortage | None:
    """As `allocate`, but cheaper, for when it only matters whether the claims fit."""
    picks = _choose(needs, inventory, taken)
    return picks if isinstance(picks, Shortage) else None


def allocate(needs: Needs, inventory: Inventory, taken: Taken) -> tuple[Allocation, ...] | Shortage:
    if isinstance(picks := _choose(needs, inventory, taken), Shortage):
        return picks
    chosen: list[list[tuple[Request, Device]]] = [[] for _ in needs.specs]
    for option, number in picks:
        chosen[option.claim].append((option.request, inventory.devices[number]))
    return tuple(
        Allocation(
            tuple(_result(request, device) for request, device in own),
            _nodes([device for _, device in own], inventory.node),
            _config(needs, spec, list(dict.fromkeys(request for request, _ in own))),
        )
        for spec, own in zip(needs.specs, chosen, strict=True)
    )


def candidates(needs: Needs, inventory: Inventory) -> list[list[tuple[Request, list[Device]]]]:
    """For each request of each claim, its alternatives with the devices that would do if free."""
    if isinstance(problem := needs.on(inventory), Shortage):
        return []
    return [
        [(each.request, [inventory.devices[n] for n in members(each.usable)]) for each in options]
        for options in problem.requests
    ]


def _choose(needs: Needs, inventory: Inventory, taken: Taken) -> Picks | Shortage:
    if isinstance(problem := needs.on(inventory), Shortage):
        return problem
    key = problem, inventory.use(taken) if problem.layout.consumes else Use()
    if (found := _solved.get(key)) is None:
        if len(_solved) >= _MOST_SOLVED:
            _solved.clear()
        found = _solved[key] = _solve(needs, *key)
    return found


def _solve(needs: Needs, problem: Problem, use: Use) -> Picks | Shortage:
    budget = limits.DEVICE_SEARCH.most // (1 if needs.abandoned_searches < _FULL_SEARCHES else 10)
    search = Search(problem, use, budget)
    try:
        found = shortages.evident(search) or search.run()
    except SelectorFailedError as error:
        return error.shortage
    except BudgetSpentError:
        needs.abandoned_searches += 1
        text = "the search for devices was given up, as there are too many ways to combine them"
        return Shortage(0, text, text)
    return shortages.after_search(problem, use, budget) if found is None else found


def _result(request: Request, device: Device) -> Result:
    share = consumed(request, device) if device.shareable else None
    return Result(request.name, device.id, request.admin_access, share)


def _nodes(devices: list[Device], node: str) -> NodeSelection:
    """The nodes that reach all of the devices."""
    if any(each.nodes.name or each.binds_to_node for each in devices):
        return NodeSelection(node)
    terms = [term for each in devices for term in each.nodes.terms or ()]
    labels = dict.fromkeys(each for term in terms for each in term.match_expressions)
    fields = dict.fromkeys(each for term in terms for each in term.match_fields)
    return NodeSelection(terms=(NodeTerm(tuple(labels), tuple(fields)),) if terms else None)


def _config(needs: Needs, spec: ClaimSpec, requests: list[Request]) -> tuple[Config, ...]:
    by_class: dict[str, list[str]] = {}
    for request in requests:
        by_class.setdefault(request.class_name, []).append(request.name)
    of_classes = [
        Config(opaque, tuple(names), "FromClass")
        for name, names in by_class.items()
        for opaque in needs.classes[name].config
    ]
    own = [
        c for c in spec.config if not c.requests or any(r.is_among(c.requests) for r in requests)
    ]
    return (*of_classes, *own)
