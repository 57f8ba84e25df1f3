"""Selectors and terms that are looked up in an index give what a look at every pod gives."""

import random

import pytest

from muster.framework import Hold, HoldKind, NodeRow, Pod, Snapshot
from muster.framework.rows import NodeTable
from muster.model.constraints import PodTerm, Shape
from muster.model.nodes import Node
from muster.model.selectors import LabelSelector, Requirement
from muster_plugins.pod_selection import PodFilter, matching_pods, pods_on
from muster_plugins.pod_terms import OutwardTerms, counted_holds, uses_of

OPERATORS = ["In", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Like"]
VALUES = ["1", "2", "x", *"klmnopqrs"]


class World(random.Random):
    def some(self, items, most):
        return self.sample(items, self.randint(0, most))

    def selector(self):
        def values():
            return tuple(self.some(VALUES[:3], 2) if self.random() < 0.9 else VALUES[1:])

        requirements = (
            Requirement(k, self.choice(OPERATORS), values()) for k in self.some("ab", 2)
        )
        return LabelSelector(tuple(requirements)) if self.random() < 0.95 else None

    def namespaces(self):
        return frozenset(self.some("uvw", 3))

    def pod(self, terms):
        shape = Shape(
            (),
            anti_affinity=tuple(self.some(terms, 2)),
            preferred_pods=tuple((self.choice([-1, 1]), each) for each in self.some(terms, 2)),
        )
        labels = {key: self.choice(VALUES[:3]) for key in self.some("ab", 2)}
        uid, namespace, terminating = str(self.random()), self.choice("uv"), self.random() < 0.2
        return Pod(uid, namespace, uid, {}, shape, labels=labels, terminating=terminating)

    def change(self, table, terms):
        name = f"n{self.randrange(16)}"
        row = table.rows[table.index[name]] if name in table.index else None
        if row is None:
            table.put(NodeRow.of(Node(name, {name: 1}, labels={name: "1"}), ()))
        elif self.random() < 0.05:
            table.pop(name)
        elif row.pods and self.random() < 0.3:
            table.put(row.without_pod(self.choice(row.pods).uid))
        else:
            pod, kind = self.pod(terms), self.choice([None, None, None, *HoldKind])
            table.put(row.with_pod(pod, kind and Hold(pod.gang_key, kind, pod, name, 0, None)))


def weighted_terms(pod):
    return {*((0, term) for term in pod.shape.anti_affinity), *pod.shape.preferred_pods}


@pytest.mark.parametrize("seed", range(4))
def test_indexes_follow_changes_and_drafts(seed):
    world, table = World(seed), NodeTable()
    terms = [PodTerm("key", world.selector(), world.namespaces()) for _ in range(12)]
    for _ in range(150):
        for _ in range(world.choice([1, 3, 30])):
            world.change(table, terms)
        assert table.label_keys == table.index.keys()
        assert table.offers("n0") == ("n0" in table.index)
        snapshot = Snapshot(table, None, table.stamps)
        for _ in range(world.randint(0, 2) if len(snapshot) else 0):
            snapshot = snapshot.with_pod(world.pod(terms), world.randrange(len(snapshot)))
        nodes, holds = snapshot.nodes, frozenset(world.some([*HoldKind], 3))

        filters = [
            PodFilter(world.selector(), world.namespaces(), world.random() < 0.5)
            for _ in range(world.randint(1, 2))
        ]
        for combine in all, any:
            assert matching_pods(nodes, holds, *filters, any_one=combine is any).tolist() == [
                sum(combine(each.matches(pod) for each in filters) for pod in pods_on(row, holds))
                for row in nodes
            ]

        weight, chosen = world.choice([-1, 0, 1]), frozenset(world.some(terms[:5], 2))
        wanted, counted = {(weight, term) for term in chosen}, counted_holds(weight)
        assert uses_of(nodes, weight, chosen).tolist() == [
            sum(len(weighted_terms(pod) & wanted) for pod in pods_on(row, counted)) for row in nodes
        ]

        newcomer = world.pod(terms)
        present = {
            (weight, term)
            for row in nodes
            for weight in (-1, 0, 1)
            for pod in pods_on(row, counted_holds(weight))
            for term in terms
            if (weight, term) in weighted_terms(pod)
        } | weighted_terms(newcomer)
        matching = {
            e for e in present if PodFilter(e[1].selector, e[1].namespaces).matches(newcomer)
        }
        assert matching <= OutwardTerms(snapshot, [newcomer.shape]).candidates(newcomer) <= present
