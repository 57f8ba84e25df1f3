"""When a pod may be bound to a sliced node, so that its containers get the card that was chosen.

The kubelet does not tell a device plugin which pod it is asking for. The agent therefore looks at
the node's pods that are bound but not started, and needs those that ask for one resource to agree
on their cards. So a bind for other cards waits until the kubelet has started the earlier pods.
"""

from muster.framework import BindContext, NodeRow
from muster.model.gpus import takes_cards
from muster.model.pods import Pod
from muster.state.books import Books
from muster.state.gang import Launch
from muster.state.holds import HoldKind


def unadvertised(books: Books, context: BindContext) -> list[str]:
    """The kubelet ignores a resource that it does not know, and starts the pod with no card."""
    row = books.ledger.row(context.node) if context.pod.cards else None
    if row is None:
        return []
    return [name for name in _card_resources(context.pod) if not row.node.allocatable.get(name)]


def pods_in_the_way(books: Books, context: BindContext) -> list[Pod]:
    """The pods on its node, for other cards, that the kubelet has yet to start."""
    pod = context.pod
    row = books.ledger.row(context.node) if pod.cards else None
    if row is None:
        return []
    resources = set(_card_resources(pod))
    rivals = (
        other
        for other in row.pods
        if other.cards != pod.cards and not resources.isdisjoint(other.requests)
    )
    return [books.pods[other.uid] for other in rivals if _is_unacknowledged(books, other)]


def _is_unacknowledged(books: Books, pod: Pod) -> bool:
    latest = books.pods.get(pod.uid)
    if latest is None:
        return False  # A placeholder.
    if latest.node:
        return not latest.started
    launch = books.gangs[latest.gang_key].conduct.launch
    return launch is not None and launch.has_sent(pod.uid)


def _card_resources(pod: Pod) -> list[str]:
    return [name for name in pod.requests if takes_cards(name)]


def room_is_free(books: Books, launch: Launch, node: str | None = None) -> bool:
    """Whether a plan, or its part on one node, still fits beside what is bound or about to be."""
    rows: dict[str, NodeRow] = {}
    for context in launch.unbound.values():
        if node not in (None, context.node):
            continue
        row = books.ledger.row(context.node)
        if row and context.node not in rows:
            present = tuple(pod for pod in row.pods if _is_firm(books, launch, pod.uid))
            rows[context.node] = NodeRow.of(row.node, present)
        if row is None or not rows[context.node].admits(context.pod):
            return False
        rows[context.node] = rows[context.node].with_pod(context.pod)
    return True


def _is_firm(books: Books, launch: Launch, uid: str) -> bool:
    hold = books.holds.get(uid)
    if hold is None:
        return True
    other = books.gangs[hold.owner].conduct.launch
    return (
        hold.kind is HoldKind.BINDING
        and other is not None
        and other is not launch
        and not other.evicts
    )
