"""A node with the pods charged to it, and the table of all such rows."""

import itertools
from collections.abc import Container, Hashable, Mapping
from operator import le

import numpy as np
from msgspec import Struct

from muster.framework.columns import Column, Recent, Stamps
from muster.framework.holds import Hold
from muster.framework.pod_index import KeysFn, PodIndex
from muster.model.devices import Grant
from muster.model.gpus import GPU, SlicedNode, Users, takes_cards
from muster.model.nodes import Node
from muster.model.pods import Pod
from muster.model.profiles import requested_profiles
from muster.model.resources import GPU as WHOLE_CARD
from muster.model.resources import LARGEST_AMOUNT, Resources, excess, total

_CACHED_COLUMNS = 256
_CACHED_SELECTIONS = 512


class NodeRow(Struct, frozen=True):
    """A node, and all that takes room on it."""

    node: Node
    pods: tuple[Pod, ...]  # Bound, placed on the draft, or only held for.
    requested: Resources
    cards: SlicedNode | None  # With those pods on them.
    holds: Mapping[str, Hold] = {}  # By the UID of the pod that each is for.

    @classmethod
    def of(cls, node: Node, pods: tuple[Pod, ...], holds: Mapping[str, Hold] = {}) -> "NodeRow":
        """Of the `holds`, the row keeps those that are for one of the pods."""
        kept = {pod.uid: holds[pod.uid] for pod in pods if pod.uid in holds} if holds else holds
        return cls(
            node, pods, total(pod.requests for pod in pods), _charged(node.cards, pods), kept
        )

    @property
    def assigned(self) -> tuple[Pod, ...]:
        """The pods that are bound here or placed on the draft, without those of the holds."""
        if not self.holds:
            return self.pods
        return tuple(pod for pod in self.pods if pod.uid not in self.holds)

    def capacity(self, resource: str) -> int:
        if self.node.cards and takes_cards(resource):
            return self.node.cards.offered(resource)
        return self.node.allocatable.get(resource, 0)

    def free(self, resource: str) -> int:
        """Below zero on a node that others have overfilled."""
        requested = self.requested.get(resource, 0)
        if requested > LARGEST_AMOUNT:
            requested = LARGEST_AMOUNT
        if self.cards is None or not takes_cards(resource):
            return self.node.allocatable.get(resource, 0) - requested
        free = self.cards.free(resource)
        if all(gpu.healthy and gpu.shareable for gpu in self.cards.gpus):
            return free
        # The kubelet counts the pods on a sick card against what the healthy ones offer.
        counted = sum(pod.shape.kubernetes_requests.get(resource, 0) for pod in self.pods)
        return min(free, self.capacity(resource) - min(counted, LARGEST_AMOUNT))

    def free_without(self, uids: Container[str], resource: str) -> int:
        """What would be free once these pods had left."""
        if self.cards is not None and takes_cards(resource):
            return self.without_pods(uids).free(resource)
        staying = 0
        for pod in self.pods:
            if pod.uid not in uids:
                staying += pod.requests.get(resource, 0)
        return self.node.allocatable.get(resource, 0) - min(staying, LARGEST_AMOUNT)

    def has_room(self, requests: Resources) -> bool:
        return all(map(le, requests.values(), map(self.free, requests)))

    def admits(self, pod: Pod) -> bool:
        """Whether there is room for a pod, on the very cards and devices that it names."""
        if not self.has_room(pod.requests) or (pod.devices and self._has_taken(pod.devices)):
            return False
        if self.cards is None or not any(map(takes_cards, pod.requests)):
            return not pod.cards
        if requested_profiles(pod.requests):
            return pod.cards in self.cards.options(pod.requests, pod.shape.mps_clients) and all(
                self.serves_user_of(pod, gpu) for gpu in self.cards.gpus if gpu.id in pod.cards
            )
        idle = {gpu.id for gpu in self.cards.gpus if gpu.idle}
        return len(idle.intersection(pod.cards)) == len(pod.cards) == pod.requests[WHOLE_CARD]

    def serves_user_of(self, pod: Pod, gpu: GPU) -> bool:
        """Whether MPS would run a pod's slices on a card without waiting for another user's."""
        user = pod.shape.mps_user
        if gpu.multi_user or not user:
            return True
        others = self.users_on(gpu)
        if isinstance(user, Users):
            return user is Users.OWN and not others
        return others <= {user}

    def users_on(self, gpu: GPU) -> set[str]:
        """Room that is held for pods which do not exist yet has no user."""
        return {user for pod in self.pods_on(gpu) if (user := pod.shape.mps_user)}

    def pods_on(self, gpu: GPU) -> list[Pod]:
        return [pod for pod in self.pods if gpu.id in pod.cards or str(gpu.index) in pod.cards]

    def with_pod(self, pod: Pod, hold: Hold | None = None) -> "NodeRow":
        """With a `hold`, the room is only held for the pod."""
        requested = dict(self.requested)
        for name, amount in pod.requests.items():
            requested[name] = requested.get(name, 0) + amount
        holds = {**self.holds, pod.uid: hold} if hold else self.holds
        return NodeRow(self.node, (*self.pods, pod), requested, _charged(self.cards, (pod,)), holds)

    def with_version(self, pod: Pod, hold: Hold | None = None) -> "NodeRow":
        """For a pod that is here already, and takes the same room as before."""
        pods = tuple([pod if each.uid == pod.uid else each for each in self.pods])
        holds = {**self.holds, pod.uid: hold} if hold else self._holds_without(pod.uid)
        return NodeRow(self.node, pods, self.requested, self.cards, holds)

    def without_pods(self, uids: Container[str]) -> "NodeRow":
        pods = tuple([pod for pod in self.pods if pod.uid not in uids])
        holds = {uid: hold for uid, hold in self.holds.items() if uid not in uids}
        requested = total([pod.requests for pod in pods])
        return NodeRow(self.node, pods, requested, self._cards_without(uids), holds)

    def without_pod(self, uid: str) -> "NodeRow":
        at = [pod.uid for pod in self.pods].index(uid)
        pods = self.pods[:at] + self.pods[at + 1 :]
        cards = self._cards_without((uid,))
        requested = excess(self.requested, self.pods[at].requests)
        return NodeRow(self.node, pods, requested, cards, self._holds_without(uid))

    def _cards_without(self, uids: Container[str]) -> SlicedNode | None:
        """Only the cards that these pods are on are worked out again."""
        cards, empty = self.cards, self.node.cards
        if cards is None or empty is None:
            return None
        staying = tuple([pod for pod in self.pods if pod.uid not in uids])
        if cards.unlocated_cards or cards.unlocated_slices:
            return _charged(empty, staying)
        left = (empty.card(each) for pod in self.pods if pod.uid in uids for each in pod.cards)
        if not (emptied := list(filter(None, left))):
            return cards
        ids = {name for gpu in emptied for name in (gpu.uuid, str(gpu.index))}
        sharing = tuple([pod for pod in staying if not ids.isdisjoint(pod.cards)])
        return _charged(cards.with_cards(*emptied), sharing)

    def _has_taken(self, wanted: tuple[Grant, ...]) -> bool:
        return any(
            other.claim != grant.claim and not other.exclusive.isdisjoint(grant.exclusive)
            for pod in self.pods
            for other in pod.devices
            for grant in wanted
        )

    def _holds_without(self, uid: str) -> Mapping[str, Hold]:
        if uid not in self.holds:
            return self.holds
        return {other: hold for other, hold in self.holds.items() if other != uid}


def _charged(cards: SlicedNode | None, pods: tuple[Pod, ...]) -> SlicedNode | None:
    if cards is not None:
        for pod in pods:
            cards = cards.charge(str(pod), pod.requests, pod.cards, pod.shape.mps_clients)
    return cards


class Vocabulary:
    """The values that some attribute of nodes has taken, and each node's index among them."""

    def __init__(self) -> None:
        self.codes: dict[Hashable, int] = {}
        self.column = Column()


class NodeTable:
    """Rows with no gaps, their stamps, and the columns derived from them."""

    def __init__(self) -> None:
        self.rows: list[NodeRow] = []
        self.index: dict[str, int] = {}
        self.node_stamps: Stamps = np.empty(0, np.int64)  # These change with a node alone.
        self.node_epoch = 0
        self.pods_with_terms = 0
        self.window_starts: list[float] = []  # Of each node's next window, sorted.
        self.columns = Recent(Column, _CACHED_COLUMNS)
        self.vocabularies = Recent(Vocabulary, _CACHED_COLUMNS)
        # Selectors are endless, so what they pick is kept apart from the columns that all need.
        self.selections = Recent(Column, _CACHED_SELECTIONS)
        self.pod_indexes: dict[KeysFn, PodIndex] = {}
        self.rows_read = 0  # To fill columns, since a cycle last counted that as its work.
        self._next_stamp = itertools.count()
        self._names: dict[str, tuple[int, set[str]]] = {}  # Each with its `node_epoch`.
        self._stamps: Stamps = np.empty(0, np.int64)
        self._unstamped: set[int] = set()

    @property
    def stamps(self) -> Stamps:
        """These change with a node or its pods. Renewing them takes a copy, so is done on read."""
        if self._unstamped:
            self._stamps = self.restamp(self._stamps, *self._unstamped)
            self._unstamped.clear()
        return self._stamps

    @property
    def label_keys(self) -> set[str]:
        """Those that any node has."""
        return self._names_in("labels")

    def offers(self, resource: str) -> bool:
        """False only if no node has any of it."""
        return resource in self._names_in("allocatable") or takes_cards(resource)

    def _names_in(self, field: str) -> set[str]:
        epoch, names = self._names.get(field, (-1, set()))
        if epoch != self.node_epoch:
            names = set().union(*(getattr(row.node, field) for row in self.rows))
            self._names[field] = self.node_epoch, names
        return names

    def restamp(self, stamps: Stamps, *rows: int) -> Stamps:
        stamps = stamps.copy() if rows[0] < len(stamps) else np.append(stamps, 0)
        for at in rows:
            stamps[at] = next(self._next_stamp)
        return stamps

    def put(self, row: NodeRow) -> None:
        at = self.index.setdefault(row.node.name, len(self.rows))
        if at == len(self.rows) or self.rows[at].node is not row.node:
            self.node_stamps = self.restamp(self.node_stamps, at)
            self.node_epoch += 1
        if at == len(self.rows):
            self.rows.append(row)
            self._stamps = self.restamp(self._stamps, at)
        else:
            self.rows[at] = row
            self._unstamped.add(at)

    def pop(self, name: str) -> NodeRow:
        at = self.index.pop(name)
        removed, last = self.rows[at], self.rows.pop()
        self._stamps, self.node_stamps = self.stamps[:-1], self.node_stamps[:-1]
        self.node_epoch += 1
        if last is not removed:
            self.index[last.node.name] = at
            self.put(last)
        return removed
