"""The quorum evaluator, on tables and against brute force."""

import itertools
import random

import pytest

from muster.model.constraints import Shape
from muster.model.gangs import Dialect, Membership
from muster.model.pods import Pod
from muster.model.quorum import Group, Quorum, tally

PAIR = Group(2)


def member(name, role=""):
    membership = Membership(Dialect.MUSTER, "g", role=role)
    return Pod(name, "default", name, {}, Shape(()), membership=membership)


@pytest.mark.parametrize(
    ("tree", "paths", "missing", "unmet"),
    [
        (Group(1), [], 1, ((), 1)),
        (Group(1), [()], 0, None),
        (Group(2, {"ps": Group(1)}), [(), ()], 1, (("ps",), 1)),
        (Group(4, {"ps": Group(1)}), [("ps",)], 3, ((), 3)),
        (Group(0, {"a": PAIR, "b": PAIR}), [("a",)] * 4, 2, (("b",), 2)),
        (Group(0, {"a": PAIR, "b": PAIR}, min_groups=1), [("b",)], 1, (("b",), 1)),
        (Group(0, {"a": PAIR, "b": PAIR}, min_groups=1), [("b",)] * 2, 0, None),
        (Group(0, {"a": Group(3, {"x": PAIR})}), [("a", "x"), ("a",)], 1, (("a", "x"), 1)),
    ],
)
def test_what_is_missing(tree, paths, missing, unmet):
    counts = tally(paths)
    assert (tree.missing(counts), tree.unmet(counts)) == (missing, unmet)
    assert tree.remaining(counts).missing({}) == missing


@pytest.mark.parametrize("seed", range(40))
def test_the_chosen_members_are_the_fewest_and_all_others_are_spare(seed):
    chance = random.Random(seed)
    pods = [member(f"p{n}", chance.choice(["", "ps", "worker"])) for n in range(7)]
    roles = {
        role: chance.randint(0, sum(pod.role == role for pod in pods)) for role in ("ps", "worker")
    }
    size, leaders = chance.randint(1, 7), chance.sample(pods, chance.randint(0, 2))
    quorum = Quorum.of(size, roles, leaders)

    def suffices(some):
        has_roles = all(sum(pod.role == role for pod in some) >= n for role, n in roles.items())
        return len(some) >= size and has_roles and all(pod in some for pod in leaders)

    subsets = [some for n in range(8) for some in itertools.combinations(pods, n)]
    assert [quorum.is_met_by(some) for some in subsets] == list(map(suffices, subsets))
    needed, rest = quorum.split(pods)
    assert suffices(needed)
    assert len(needed) == len(next(filter(suffices, subsets))) == quorum.root.missing({})
    spare = quorum.spare(tally(map(quorum.path, pods)), pods)
    assert suffices([pod for pod in pods if pod not in spare])
    assert len(spare) == len(rest)


def random_tree(chance, depth=2):
    if depth == 0 or chance.random() < 0.3:
        return Group(chance.randint(1, 2))
    groups = {name: random_tree(chance, depth - 1) for name in "abc"[: chance.randint(2, 3)]}
    return Group(0, groups, chance.choice([None, 1, 2]))


def leaves(group, path=()):
    below = [at for name, each in group.groups.items() for at in leaves(each, (*path, name))]
    return below or [path]


def satisfied(group, paths):
    children = [satisfied(e, [p[1:] for p in paths if p[0] == n]) for n, e in group.groups.items()]
    least = len(children) if group.min_groups is None else group.min_groups
    return len(paths) >= group.min_pods and sum(children) >= least


@pytest.mark.parametrize("seed", range(60))
def test_a_gang_of_sub_groups_starts_grows_and_shrinks_by_whole_ones(seed):
    chance = random.Random(seed)
    root = Group(0, {name: random_tree(chance, 1) for name in "xyz"}, chance.choice([1, 2]))
    places = [path for path in leaves(root) for _ in range(2)]
    pods = [
        Pod(f"p{n}", "", "", {}, Shape(()), membership=Membership(Dialect.OWNER, "g", subgroup=at))
        for n, at in enumerate(chance.sample(places, min(len(places), 9)))
    ]
    quorum = Quorum(root, by_subgroup=True)

    def is_whole(some):
        paths = [pod.membership.path for pod in some]
        touched = {(), *(path[:depth] for path in paths for depth in (1, 2))}
        return all(
            satisfied(root.at(at), [p[len(at) :] for p in paths if p[: len(at)] == at])
            for at in touched
        )

    subsets = [some for n in range(10) for some in itertools.combinations(pods, n)]
    whole = list(filter(is_whole, subsets))
    assert list(filter(quorum.is_met_by, subsets)) == whole
    needed, rest = quorum.split(pods)
    assert is_whole(needed) == bool(whole)
    if not whole:
        return
    running = list(needed)
    for step in quorum.increments(needed, rest):
        running += step
        assert is_whole(running)
    assert len(running) == len({pod.uid for pod in running}) == len(whole[-1])
    spare = quorum.spare(tally(map(quorum.path, running)), running)
    assert is_whole([pod for pod in running if pod not in spare])
