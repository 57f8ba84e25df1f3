"""Members that repel each other need a domain each. Counting those can spare a whole search."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from muster.cycle.placement.pod_sets import PodSet
from muster.cycle.placement.problem import PlacementProblem
from muster.framework import Mask, Nodes, Scope, Snapshot
from muster.model.constraints import PodTerm

_PLUGIN = "podaffinity"  # A config can turn its predicate off.
_MOST_TERMS = 4  # Of each pod set. Any fewer than all still give a true bound.


def never_apart(problem: PlacementProblem, snapshot: Snapshot) -> bool:
    """Whether the nodes that suit the members are in too few domains, even if they were empty."""
    sets = {at for _, repelling in _repelling(problem) for at in repelling}
    masks = {at: problem.pod_sets[at].evaluator.feasible(snapshot, Scope.NODE) for at in sets}
    placed = (0,) * len(problem.sizes)
    return bool(sets) and lacks_domains(problem, snapshot.nodes, masks, placed, problem.sizes)


def lacks_domains(
    problem: PlacementProblem,
    nodes: Nodes,
    masks: Mapping[int, Mask],
    placed: Sequence[int],
    most: Sequence[int],
) -> bool:
    """Whether no quorum is possible, if each pod set adds members on its mask, up to `most`."""
    essential = problem.essential(most) if _repelling(problem) else []
    for key, repelling in _repelling(problem):
        domains = nodes.label(key)
        usable, needed, offered, room = np.zeros(len(nodes), np.bool_), 0, 0, 0
        for at in filter(masks.__contains__, repelling):
            if (masks[at] & ~domains.known).any():
                continue  # A node without the label is in no domain, and takes any number.
            usable |= masks[at]
            room = int(np.count_nonzero(np.bincount(domains.codes[usable])))
            needed += max(essential[at] - placed[at], 0)
            offered += most[at] - placed[at]
            problem.work.charge(0.3)
            if needed > room:
                return True
        if sum(most) - max(offered - room, 0) < problem.fewest:
            return True
    return False


def _repelling(problem: PlacementProblem) -> list[tuple[str, tuple[int, ...]]]:
    """Each topology key, with pod sets of which no two members may share a domain."""
    if problem.repelling is None:
        by_term: dict[PodTerm, list[int]] = {}
        for at, pod_set in enumerate(problem.pod_sets):
            for term in islice(_own_terms(pod_set), _MOST_TERMS):
                by_term.setdefault(term, []).append(at)
        problem.repelling = list({(e.topology_key, (*sets,)): 0 for e, sets in by_term.items()})
    return problem.repelling


def _own_terms(pod_set: PodSet) -> Iterator[PodTerm]:
    """The anti-affinity terms that the members both have and match."""
    pod = pod_set.evaluator.pod
    for term in dict.fromkeys(pod.shape.anti_affinity):
        selector = term.namespace_selector
        covered = pod.namespace in term.namespaces or (selector and not selector.requirements)
        matches = covered and term.selector and term.selector.matches(pod.labels)
        if matches and _PLUGIN in pod_set.evaluator.predicate_plugins:
            yield term
