"""Random quorum trees on small clusters, against brute force; and random days of whole gangs."""

import random
from collections import Counter, defaultdict

import pytest
from msgspec import structs

from muster.framework import Plan
from muster.model.quorum import Group, Quorum, tally
from muster.state.effects import BindPod
from tests.support.core import Core
from tests.support.cycles import attempt, plan
from tests.support.dialects import kai_group, kai_pods
from tests.support.manifests import gang, node, pod, queue

LEVELS = [(), (), ("block",), ("block", "rack"), ("block", "rack"), ("rack",)]


def random_nodes(chance, count, sizes):
    labels = ({"block": chance.choice("ab"), "rack": chance.choice("12")} for _ in range(count))
    return {
        f"n{at}": (chance.choice(sizes), each if chance.random() < 0.9 else {})
        for at, each in enumerate(labels)
    }


def random_group(chance, path, pods):
    """Adds the path and the GPUs of each of the group's pods to `pods`."""
    before, names = len(pods), "xyz"[: chance.choice([(2, 3), (0, 0, 0, 2), (0,)][len(path)])]
    groups = {name: random_group(chance, (*path, name), pods) for name in names}
    own = chance.choice((0, 0, 1) if groups else (1, 2, 2))
    pods += [(path, chance.choice((1, 1, 2))) for _ in range(own)]
    size = len(pods) - before
    return Group(
        chance.choice((0, 0, chance.randint(0, size)) if groups else (size, size, size - 1)),
        groups,
        chance.choice((None, chance.randint(0, len(groups)))) if groups else None,
        required_topology=chance.choice(LEVELS) if path else (),
        # Preferences list no wider level, so they change no domain's path.
        preferred_topology=chance.choice([(), (), ("rack",)]) if path else (),
    )


def is_satisfied(group, path, paths):
    met = sum(is_satisfied(each, (*path, name), paths) for name, each in group.groups.items())
    enough = met >= (len(group.groups) if group.min_groups is None else group.min_groups)
    return enough and sum(each[: len(path)] == path for each in paths) >= group.min_pods


def is_whole(root, paths):
    groups = {path[:depth] for path in paths for depth in range(len(path) + 1)}
    return all(is_satisfied(root.at(each), each, paths) for each in {(), *groups})


def keeps_domains(root, required, nodes, places):
    """`places` has the path and the node of each placed pod."""
    values = defaultdict(set)
    for path, name in places:
        for depth in range(len(path) + 1):
            for key in root.at(path[:depth]).required_topology if depth else required:
                values[path[:depth], key].add(nodes[name][1].get(key))
    return all(len(each) == 1 and None not in each for each in values.values())


def can_start(root, required, nodes, pods, bound=()):
    """`root` is what remains of the quorum beside the `bound` members."""

    def extend(places, pods, free):
        paths = [path for path, _ in places]
        if not pods:
            return is_whole(root, paths)
        if not is_satisfied(root, (), paths + [path for path, _ in pods]):
            return False
        (path, gpus), *rest = pods
        for name in (name for name in nodes if free[name] >= gpus):
            more, left = (*places, (path, name)), free | {name: free[name] - gpus}
            if keeps_domains(root, required, nodes, (*bound, *more)) and extend(more, rest, left):
                return True
        return extend(places, rest, free)

    return extend((), pods, {name: gpus for name, (gpus, _) in nodes.items()})


def random_case(chance):
    while True:
        root = random_group(chance, (), pods := [])
        if len(pods) <= 7 and root.missing({}):
            return root, pods, chance.choice([(), (), ("block",)])


def planned(core, root, pods, required, bound=(), **options):
    context = attempt(core, *gang("g", [gpus for _, gpus in pods], **options))
    [demand] = context.demands
    paths = {f"g-{at}": path for at, (path, _) in enumerate(pods)}

    def member(each, path, node=""):
        membership = structs.replace(each.membership, subgroup=path)
        return structs.replace(each, membership=membership, node=node)

    demand = structs.replace(
        demand,
        pods=tuple(member(each, paths[each.name]) for each in demand.pods),
        quorum=Quorum(root, by_subgroup=True),
        needed=root.missing({}),
        required_topology=required,
        bound=tuple(member(demand.lead, *each) for each in bound),
        bound_to=tuple(name for _, name in bound),
    )
    context.demands = (demand,)
    outcome, _ = plan(core, context)
    if not (isinstance(outcome, Plan) and outcome.complete):
        return None, []
    return outcome, [(paths[each.pod.name], each.node) for each in outcome.placements]


@pytest.mark.parametrize("seed", range(6))
def test_a_tree_is_placed_if_and_only_if_it_can_be(seed):
    chance, started = random.Random(seed), Counter()
    for _ in range(25):
        nodes, (root, pods, required) = random_nodes(chance, 4, (1, 2, 3)), random_case(chance)
        core = Core(
            *(node(name, gpus=gpus, labels=labels) for name, (gpus, labels) in nodes.items())
        )
        bound = [(chance.choice(pods)[0], name) for name in ["n0"] if nodes[name][1]]
        if chance.random() < 0.5 and (rest := root.remaining(tally(p for p, _ in bound))).missing(
            {}
        ):
            root = rest
        else:
            bound = []
        outcome, places = planned(core, root, pods, required, bound)
        assert bool(places) == can_start(root, required, nodes, pods, bound), (root, pods, nodes)
        started[bool(places)] += 1
        if places:
            assert is_whole(root, [path for path, _ in places])
            assert keeps_domains(root, required, nodes, [*bound, *places])
            used = Counter()
            for each in outcome.placements:
                used[each.node] += each.pod.requests["nvidia.com/gpu"]
            assert all(gpus <= nodes[name][0] for name, gpus in used.items())
    assert len(started) == 2


@pytest.mark.parametrize("seed", range(4))
def test_a_tree_evicts_if_that_lets_it_start_and_no_victim_is_one_too_many(seed):
    chance, evictions = random.Random(seed), 0
    for _ in range(15):
        nodes, (root, pods, required) = random_nodes(chance, 4, (2, 3)), random_case(chance)
        running = {
            f"{name}-{at}": (name, chance.choice((0, 0, 0, 9)))
            for name, (gpus, _) in nodes.items()
            for at in range(chance.randint(gpus - 1, gpus))
        }

        def fits_without(gone, nodes=nodes, running=running, case=(root, pods, required)):
            used = Counter(at for name, (at, _) in running.items() if name not in gone)
            left = {name: (gpus - used[name], labels) for name, (gpus, labels) in nodes.items()}
            return can_start(case[0], case[2], left, case[1])

        core = Core(
            *(node(name, gpus=gpus, labels=labels) for name, (gpus, labels) in nodes.items()),
            *(pod(name, 1, nodeName=at, priority=p) for name, (at, p) in running.items()),
        )
        outcome, places = planned(core, root, pods, required, priority=5)
        lower = {name for name, (_, priority) in running.items() if not priority}
        assert bool(places) == fits_without(lower), (root, pods, nodes, running)
        if places:
            assert is_whole(root, [path for path, _ in places])
            assert keeps_domains(root, required, nodes, places)
            victims = {each.name for each in outcome.victims}
            assert victims <= lower
            assert not any(fits_without(victims - {each}) for each in victims)
            evictions += bool(victims)
    assert evictions


def as_kai(group, name="", parent=""):
    """KAI's PodGroup has a minimum of pods at the leaves, and of groups above them."""
    least = {"minSubGroup": group.min_groups} if group.groups else {"minMember": group.min_pods}
    yield {"name": name, **least} | ({"parent": parent} if parent else {})
    for child, each in group.groups.items():
        yield from as_kai(each, child, name)


@pytest.mark.parametrize("seed", range(3))
def test_what_is_left_of_a_victim_is_whole(seed):
    chance, shrunk = random.Random(seed), 0

    def tree(name, paths, path=()):
        if len(path) == 2 or (path and chance.random() < 0.5):
            paths[name] = path
            return Group(chance.randint(1, 2))
        groups = {name + each: tree(name + each, paths, (*path, name + each)) for each in "xy"}
        return Group(0, groups, chance.randint(1, 2))

    for _ in range(10):
        root = tree("", paths := {})
        sizes = {
            name: root.at(path).min_pods + chance.randint(0, 1) for name, path in paths.items()
        }
        top, *below = as_kai(root)
        group = kai_group("v", minSubGroup=top["minSubGroup"], subGroups=below)
        core = Core(node("n", gpus=sum(sizes.values())), group, *kai_pods("v", **sizes))
        while left := [paths[name.split("-")[1]] for name in core.bound if name[0] == "v"]:
            assert is_whole(root, left), (root, core.bound)
            shrunk += bool(core.released)
            wanted = min(chance.randint(1, 3), len(left))
            core.add(
                *gang(name := f"g{len(core.bound)}-{len(left)}-{shrunk}", [1] * wanted, priority=5)
            )
            assert f"{name}-0" in core.bound
    assert shrunk


@pytest.mark.parametrize("seed", range(8))
def test_blocks_stay_whole_and_in_their_racks_as_teams_come_and_go(seed):
    chance = random.Random(seed)
    nodes = random_nodes(chance, 7, (2, 4))
    core = Core(
        *(node(name, gpus=gpus, labels=labels) for name, (gpus, labels) in nodes.items()),
        *(queue(name, guarantee=8) for name in ("red", "blue")),
    )
    gangs = {}  # The size of a block, and the quorum.
    for turn in range(12):
        if gangs and chance.random() < 0.3:
            del gangs[name := chance.choice(sorted(gangs))]
            core.delete("Pod", *[n for _, n in core.objects if n.startswith(f"{name}-")])
        else:
            size, blocks = chance.choice((2, 3)), chance.randint(1, 3)
            gangs[name := f"g{turn}"] = size, size * chance.randint(1, blocks)
            settings = {
                "subgroup-size": str(size),
                "subgroup-topology": "block,rack",
                "queue": chance.choice(("red", "blue")),
                "mode": chance.choice(("Strict", "Strict", "NonStrict")),
            } | chance.choice([{}, {"preferred-topology": "block"}, {"required-topology": "block"}])
            options = {"quorum": gangs[name][1], "priority": chance.randint(0, 2)}
            core.add(*gang(name, [1] * size * blocks, settings=settings, **options))
        if turn == 6:
            core.restart()
        core.wait(chance.choice((1, 90)))
        assert core.missed_wake_ups() == []
        for name, (size, quorum) in gangs.items():
            racks = defaultdict(list)
            for member, at in core.bound.items():
                if member.startswith(f"{name}-"):
                    racks[int(member.partition("-")[2]) // size].append(
                        tuple(nodes[at][1].values())
                    )
            assert all(each == each[:1] * size and each[0] for each in racks.values())
            assert not racks or len(racks) * size >= quorum
    assert core.emitted(BindPod)
