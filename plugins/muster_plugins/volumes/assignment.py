"""Which source each unbound claim would use at each node, after the members placed so far."""

from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from muster.framework import Counts, DraftState, Mask, Pod, Snapshot
from muster.model.storage import Claim, StorageClass, Volume, VolumeRequest
from muster_plugins.volumes.binding import Choice
from muster_plugins.volumes.needs import MemberClaims
from muster_plugins.volumes.reach import ReachCache
from muster_plugins.volumes.supply import Offer, Supply

_NO_OFFER = -1


class Want(Struct, frozen=True):
    """An unbound claim. Only a shared one is named, so that members' own claims look alike."""

    request: VolumeRequest
    shared: str = ""


class _Links(Struct, frozen=True):
    """Every pair of an offer for one request and a row that it reaches, the best offers first."""

    offers: Counts
    rows: Counts
    plentiful: bool  # No claim can take anything away from another.


class _Taken(Struct, frozen=True):
    """The state of the offers once a draft's pods have drawn on them."""

    left: Counts
    picks: dict[str, tuple[int, int]]  # For each claim, its offer and its first user's row.


class Assignment:
    """Matches one cycle's unbound claims to the offers."""

    def __init__(
        self, snapshot: Snapshot, members: MemberClaims, supply: Supply, reaches: ReachCache
    ) -> None:
        self._snapshot = snapshot
        self._members = members
        self._reaches = reaches
        self._offers: list[Offer] = []
        self._numbers: dict[tuple[type, str], int] = {}
        claims = {claim.key: claim for needs in members.needs.values() for claim in needs.open}
        self._links = {
            request: self._link(supply.offers(request, len(claims)))
            for request in dict.fromkeys(claim.request for claim in claims.values())
        }
        self._whole = np.array([isinstance(each.source, Volume) for each in self._offers], np.bool_)
        amounts = np.array([each.amount for each in self._offers], np.int64)
        self._taken = DraftState(_Taken(amounts, {}), self._take)

    def wants(self, claims: Iterable[Claim]) -> tuple[Want, ...]:
        is_shared = self._members.is_shared
        return tuple(Want(each.request, each.key if is_shared(each) else "") for each in claims)

    def is_contested(self, want: Want) -> bool:
        """Whether the nodes that can meet it depend on where other members go."""
        one_node = bool(want.shared) and not want.request.for_many_nodes
        return one_node or not self._links[want.request].plentiful

    def feasible(self, wants: Sequence[Want], draft: Snapshot) -> Mask:
        taken = self._taken.of(draft)
        mask = np.ones(len(draft), np.bool_)
        for offers in self._match([w for w in wants if w.shared not in taken.picks], taken):
            mask &= offers != _NO_OFFER
        for want in wants:
            if want.shared in taken.picks:
                mask &= self._beside(want.request, *taken.picks[want.shared])
        return mask

    def choice(self, claim: Claim, draft: Snapshot) -> Choice:
        offer, row = self._taken.of(draft).picks[claim.key]
        return Choice(claim, self._offers[offer].source, draft.row(row).node.name)

    def _link(self, offers: Iterable[Offer]) -> _Links:
        numbers, rows = [], []
        for offer in offers:
            identity = type(offer.source), offer.source.key
            if identity not in self._numbers:
                self._numbers[identity] = len(self._offers)
                self._offers.append(offer)
            numbers.append(self._numbers[identity])
            rows.append(self._reaches.rows(offer.reach, self._snapshot))
        return _Links(
            np.repeat(np.array(numbers, np.int64), [len(each) for each in rows]),
            np.concatenate(rows) if rows else np.empty(0, np.int64),
            plentiful=[type(self._offers[each].source) for each in numbers] == [StorageClass],
        )

    def _match(self, wants: Sequence[Want], taken: _Taken) -> list[Counts]:
        """For each of one pod's wants in turn, the best offer that is left at each node."""
        matches: list[Counts] = []
        for want in wants:
            links = self._links[want.request]
            left = taken.left[links.offers]
            for earlier, offers in zip(wants, matches, strict=False):
                left -= self._cost(earlier, links.offers) * (offers[links.rows] == links.offers)
            usable = (left >= self._cost(want, links.offers)).nonzero()[0]
            first = np.full(len(self._snapshot), len(links.offers))
            np.minimum.at(first, links.rows[usable], usable)
            matches.append(np.append(links.offers, _NO_OFFER)[first])
        return matches

    def _cost(self, want: Want, offers: Counts) -> Counts:
        return np.where(self._whole[offers], 1, want.request.size_bytes)

    def _beside(self, request: VolumeRequest, number: int, row: int) -> Mask:
        """Where a member may go once another has decided for a claim that they share."""
        offer, mask = self._offers[number], np.zeros(len(self._snapshot), np.bool_)
        # Where a new volume can be used is known only once it is made. One for many nodes gets
        # the benefit of the doubt, or a gang that needs several could never ask for it.
        if isinstance(offer.source, Volume) or request.for_many_nodes:
            mask[self._reaches.rows(offer.reach, self._snapshot)] = True
        else:
            mask[row] = True
        return mask

    def _take(self, taken: _Taken, pod: Pod, row: int) -> _Taken:
        needs = self._members.needs.get(pod.uid)
        claims = [each for each in needs.open if each.key not in taken.picks] if needs else []
        wants = self.wants(claims)
        left, picks = taken.left.copy(), dict(taken.picks)
        for claim, want, offers in zip(claims, wants, self._match(wants, taken), strict=True):
            offer = offers[row : row + 1]
            left[offer] -= self._cost(want, offer)
            picks[claim.key] = offer.item(), row
        return _Taken(left, picks)
