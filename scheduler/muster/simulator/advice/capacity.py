"""Levers that add room: on the nodes that there are, or in new ones."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from msgspec import structs, to_builtins

from muster.framework import HoldKind, NodeRow
from muster.framework.config import Config
from muster.model.errors import counted, listed
from muster.model.gangs import GangKey
from muster.model.gpus import takes_cards
from muster.model.nodes import HOSTNAME, Node
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles
from muster.model.resources import (
    CLAIMED_GPU,
    GPU,
    PODS,
    Resources,
    excess,
    format_amount,
    is_claimed,
    largest,
    total,
    whole_gpus,
)
from muster.simulator.advice.constraints import is_open_to
from muster.simulator.advice.levers import Case, Change, Lever, Move, only
from muster.state.events import EntryUpdated, Event, NodeUpdated

_USUAL_PODS = 110  # What a kubelet offers unless it is told otherwise.
_MOST_KINDS = 3
_MOST_NEW_NODES = 5000
_MOST_COMPARISONS = 500_000


def adding_room(case: Case, quorum: list[Pod]) -> Iterator[Lever]:
    """What is short on the nodes that come nearest, taking the largest members first."""
    rows = [NodeRow.of(row.node, _staying(row, quorum[0].gang_key)) for row in _rows(case)]
    if len(rows) * len(quorum) > _MOST_COMPARISONS:
        return
    taken: dict[str, Resources] = defaultdict(dict)
    extra: dict[str, Resources] = {}
    usable = {
        pod.shape: [row for row in rows if _could_grow_for(pod, row.node)]
        for pod in {pod.shape: pod for pod in quorum}.values()
    }
    own = {
        row.node.name: NodeRow.of(row.node, members)
        for row in rows
        if (members := tuple(pod for pod in row.pods if pod.gang_key == quorum[0].gang_key))
    }

    def is_in_own_way(name: str, more: Resources) -> bool:
        """Whether the node could be freed for it only by ending the gang's own members."""
        return name in own and not own[name].has_room(total([taken[name], more]))

    for pod in sorted(quorum, key=lambda pod: -whole_gpus(pod.requests)):
        if not usable[pod.shape]:
            return
        row = min(
            usable[pod.shape],
            key=lambda row: (
                is_in_own_way(row.node.name, pod.requests),
                _distance(pod, row, taken[row.node.name]),
            ),
        )
        name = row.node.name
        taken[name] = total([taken[name], pod.requests])
        extra[name] = excess(taken[name], {each: row.free(each) for each in taken[name]})
    if any(is_claimed(name) for amounts in extra.values() for name in amounts):
        return  # Devices are no amount that a node could have more of: each has its attributes.
    alike: dict[tuple[str, tuple[tuple[str, int], ...]], list[str]] = defaultdict(list)
    for name, amounts in sorted(extra.items()):
        if amounts:
            verb = "Add" if is_in_own_way(name, {}) else "Free or add"
            alike[verb, tuple(sorted(amounts.items()))].append(name)
    changes = tuple(_room(verb, dict(amounts), names) for (verb, amounts), names in alike.items())

    def grown(event: Event) -> Event:
        if not (isinstance(event, NodeUpdated) and extra.get(event.node.name)):
            return event
        allocatable = total([event.node.allocatable, extra[event.node.name]])
        return NodeUpdated(structs.replace(event.node, allocatable=allocatable))

    if changes:
        yield Lever(lambda _: Move(changes, lambda all_: list(map(grown, all_))), combines=False)


def adding_nodes(case: Case, most: int) -> Iterator[Lever]:
    """Copies of the commonest nodes that suit it, or else nodes that are made to measure."""
    pods = list({pod.shape: pod for pod in (*case.pods, *case.expected)}.values())
    kinds: dict[Hashable, list[Node]] = defaultdict(list)
    for row in _rows(case):
        node, empty = row.node, NodeRow.of(row.node, ())
        if any(is_open_to(pod, node) and empty.has_room(pod.requests) for pod in pods):
            plain = (
                each for each in node.allocatable.items() if not requested_profiles(dict([each]))
            )
            claimed = node.devices and node.devices.product
            kinds[frozenset(plain), node.card_sizes, node.cards is None, claimed].append(node)
    most = min(most, _MOST_NEW_NODES)
    for nodes in sorted(kinds.values(), key=len, reverse=True)[:_MOST_KINDS]:
        model = nodes[0]
        gpus = len(model.cards.gpus) if model.cards else round(whole_gpus(model.allocatable))
        each = f" ({counted(gpus, 'GPU')} each)" if gpus else ""
        yield _cloning(case, model, most, f"like {model.name}{each}", (model.name,), {})
    size = largest(pod.requests for pod in pods)
    too_large = not all(any(_holds(nodes[0], pod) for nodes in kinds.values()) for pod in pods)
    if too_large and not requested_profiles(size) and not any(map(is_claimed, size)):
        selected = (each for pod in pods for each in pod.shape.node_selector.requirements)
        labels = {each.key: each.values[0] for each in selected if each.key != HOSTNAME}
        levels = (case.spec.required_topology or ()) + (case.spec.subgroup_topology or ())
        labels = dict.fromkeys(levels, "new") | labels
        marks = ", ".join(f"{key}={value}" for key, value in labels.items())
        what = f"with {_amounts(size) or 'room for a pod'}{marks and ', labelled '}{marks}"
        size.pop(PODS, None)
        values = _quantities(size) | {f"label:{key}": value for key, value in labels.items()}
        yield _cloning(
            case, Node("new", size | {PODS: _USUAL_PODS}, labels), most, what, (), values
        )


def sharing_cards(case: Case) -> Iterator[Lever]:
    """By default, the smallest slice keeps every other queue off its card."""
    if not any(requested_profiles(pod.requests) for pod in (*case.pods, *case.expected)):
        return
    shared = {"plugins": {"cards": {"arguments": {"shareAcrossQueues": True}}}}
    config = Config.parse(to_builtins(case.copy.config) | shared)
    text = (
        "Set shareAcrossQueues: true for the cards plugin in Muster's config, if a fault in one "
        "queue's pod may reach another's on the same card"
    )
    move = Move((Change("ShareAcrossQueues", text),), list, config)
    yield only(move, combines=False)


def _rows(case: Case) -> list[NodeRow]:
    """If it must share a domain: those of the one that it is in, or else of the emptiest."""
    rows, levels = list(case.views.rows), case.spec.required_topology
    if not levels:
        return rows
    lead, domains = case.pods[0], defaultdict(list)
    for row in rows:
        if all(level in row.node.labels for level in levels):
            domains[tuple(row.node.labels[level] for level in levels)].append(row)

    def preference(domain: list[NodeRow]) -> tuple[bool, float]:
        home = any(p.node and p.gang_key == lead.gang_key for row in domain for p in row.pods)
        return home, sum(_free_gpus(row) for row in domain if is_open_to(lead, row.node))

    return max(domains.values(), key=preference, default=[])


def _free_gpus(row: NodeRow) -> float:
    return whole_gpus({each: row.free(each) for each in (GPU, CLAIMED_GPU)})


def _staying(row: NodeRow, gang: GangKey) -> tuple[Pod, ...]:
    """The pods that run, and those that other running gangs have announced."""
    held = (each for each in row.holds.values() if each.kind is HoldKind.PLACEHOLDER)
    running = (pod for pod in row.pods if pod.node and not pod.terminating)
    return *running, *(each.pod for each in held if each.owner != gang)


def _holds(node: Node, pod: Pod) -> bool:
    return is_open_to(pod, node) and NodeRow.of(node, ()).has_room(pod.requests)


def _cloning(
    case: Case, model: Node, most: int, what: str, objects: tuple[str, ...], values: dict[str, str]
) -> Lever:
    offered = {name: amount for name, amount in model.allocatable.items() if not is_claimed(name)}
    # As its kubelet has it.
    plain = structs.replace(model, allocatable=offered, devices=None, windows=())

    def at(count: int) -> Move:
        names = [f"{model.name}+{number}" for number in range(count)]
        new: list[Event] = [
            NodeUpdated(structs.replace(plain, name=name, labels={**model.labels, HOSTNAME: name}))
            for name in names
        ]
        if model.devices and (amender := case.views.catalog.amender):
            new += map(EntryUpdated, amender.views.simulate_drivers(model.name, names))
        text = f"Add {counted(count, 'node')} {what if count > 1 else what.replace(' each)', ')')}"
        change = Change("AddNodes", text, objects, {"count": str(count), **values})
        return Move((change,), lambda events: [*events, *new])

    def taken_by(pods: list[Pod]) -> int:
        return len({pod.node for pod in pods if pod.node.startswith(f"{model.name}+")})

    return Lever(at, most, taken_by=taken_by)


def _could_grow_for(pod: Pod, node: Node) -> bool:
    """A node gains no new kind of resource, and what a sliced one offers is up to its cards."""
    by_cards = node.cards is not None and any(map(takes_cards, pod.requests))
    return not by_cards and pod.requests.keys() <= node.allocatable.keys() and is_open_to(pod, node)


def _distance(pod: Pod, row: NodeRow, taken: Resources) -> tuple[float, int]:
    """The share of the pod that the node lacks room for, and then how many GPUs it leaves."""
    free = {name: row.free(name) - taken.get(name, 0) for name in pod.requests}
    # What earlier members have overdrawn counts too, which spreads the shortfall over nodes.
    short = sum(amount / pod.requests[name] for name, amount in excess(pod.requests, free).items())
    return short, free.get(GPU, 0)


def _room(verb: str, amounts: Resources, names: list[str]) -> Change:
    where = f"each of {listed(names)}" if len(names) > 1 else names[0]
    what = _amounts(amounts, "more ") or f"{amounts[PODS]} more {PODS}"
    return Change("AddRoom", f"{verb} {what} on {where}", tuple(names), _quantities(amounts))


def _quantities(amounts: Resources) -> dict[str, str]:
    """Exact, where the text is rounded."""
    return {k: format_amount(k, v) if k == "cpu" else str(v) for k, v in sorted(amounts.items())}


def _amounts(amounts: Resources, more: str = "") -> str:
    shown = sorted(amounts.keys() - {PODS})
    return " and ".join(f"{format_amount(name, amounts[name])} {more}{name}" for name in shown)
