"""Follows a cluster's pods as its API server sees them, and lists what breaks the model."""

from collections import Counter
from enum import Enum

from tests.oracle.objects import CARD_GB, grouped, quorum_of, read_node, read_pod, read_queue
from tests.oracle.rules import Rules, victims_in, without


class Fault(Enum):
    WAITS = "a gang waits within its guarantee"
    NEEDLESS = "a victim could have been spared"
    IN_VAIN = "pods were evicted for a gang that did not start"
    UNLAWFUL = "a victim was protected by its guarantee, priority or annotation"
    SPLIT = "a gang or a gang group was left below its quorum"
    LIMIT = "a limit was passed"
    PROTECTED = "protected work borrows"
    IN_TURN = "gangs evict each other in turn"
    ASLEEP = "a gang was not woken"
    CRASH = "the run crashed"


class Judge:
    def __init__(self, nodes, queues, *, reserves, share_cards):
        nodes, queues = [*map(read_node, nodes)], [*map(read_queue, queues)]
        self.rules = Rules(nodes, queues, share_cards=share_cards)
        self.reserves = reserves
        self.pods = {}
        self.bound, self.nominated = {}, {}
        self.terminating = set()
        self.owed = set()  # Pods for which others were evicted, until they are bound.
        self.evictors = set()  # Which group evicted which, since work last came or went.
        self.story, self.faults = [], []
        self.seen = Counter()

    def fault(self, fault, detail):
        self.faults.append(fault)
        self.story.append(f"FAULT: {fault.value}: {detail}")

    def demand_changed(self):
        self.evictors.clear()

    def created(self, manifest):
        self.pods[manifest["metadata"]["name"]] = read_pod(manifest)

    def removed(self, name):
        pod = self.pods.pop(name)
        self.bound.pop(pod, None)
        self.nominated.pop(pod, None)
        self.terminating.discard(pod)

    def was_bound(self, name, node, cards):
        pod, rules = self.pods[name], self.rules
        self.story.append(f"  {name} is bound to {node}" + (f", cards {cards}" if cards else ""))
        others = without(self.bound, self.terminating)
        if pod.protected and not rules.may_be_protected([pod], others, lenient=True):
            self.fault(Fault.PROTECTED, name)
        self.bound[pod] = node, [int(card) for card in cards.split(",")] if cards else None
        self.nominated.pop(pod, None)
        self.owed.discard(pod)
        if passed := rules.passed_limits(self.bound):
            self.fault(Fault.LIMIT, passed)

    def evicted(self, names, nominations):
        """One plan: its victims, and the node of each pod that they make room for."""
        claim = [self.pods[name] for name in nominations]
        gone = [self.pods[name] for name in names if self.pods[name] not in self.terminating]
        # A gang that waits for its victims is being bound, and they are as good as gone.
        running = without(self.bound | self.nominated, {*self.terminating, *claim})
        if gone:
            self.story.append(f"  {gone} evicted for {nominations}")
            if claim:
                self._judge(claim, gone, running)
                self.owed |= {*claim}
            else:
                self.fault(Fault.IN_VAIN, "no pod was nominated")
        self.terminating |= {*gone}
        self.nominated |= {self.pods[name]: (node, None) for name, node in nominations.items()}

    def _judge(self, claim, gone, running):
        rules, taker = self.rules, claim[0].group
        left, groups = grouped(without(running, gone), "group"), grouped(running, "group")
        for name in grouped(gone, "group"):
            if name in left and len(quorum_of(left[name])) < len(quorum_of(groups[name])):
                self.fault(Fault.SPLIT, f"{left[name]} run on")
            if (name, taker) in self.evictors:
                self.fault(Fault.IN_TURN, f"{taker} and {name}")
            self.evictors.add((taker, name))
        # Members above the quorum may borrow what the quorum's victims leave over.
        needed = claim[:1] if taker in groups else quorum_of(claim)
        grounds = [*rules.grounds(needed, gone, running, lenient=True)]
        if not all(grounds):
            victims = zip(victims_in(gone, running), grounds, strict=True)
            self.fault(Fault.UNLAWFUL, [victim for victim, ground in victims if not ground])
        if self._knows_the_room(claim):
            self.seen["sets checked for a needless victim"] += 1
            if (fewer := rules.smaller_set(claim, gone, running)) is not None:
                self.fault(Fault.NEEDLESS, f"evicting {fewer or 'nobody'} was enough")
        self.seen.update({ground for ground in grounds if ground})
        kinds = {
            "several victims": len(grounds) > 1,
            "mixed sets": len({*grounds}) > 1,
            "spare members": any(pod.group in left for pod in gone),
            "gang groups": any(pod.group != pod.gang for pod in gone),
            "slices": any(pod.gb % CARD_GB for pod in gone),
            "while victims linger": bool(self.terminating),
        }
        self.seen.update(kind for kind, holds in kinds.items() if holds)

    def _knows_the_room(self, claim):
        """No object shows a reservation, nor the cards of a pod that waits for its victims."""
        nominated = [each for pod, each in self.nominated.items() if pod not in claim]
        if any(self.rules.nodes[node].sliced for node, _ in nominated):
            return False
        rivals = (pod for pod in self._waiting() if pod.group != claim[0].group)
        return not (self.reserves and any(rivals))

    def _waiting(self):
        return [pod for pod in self.pods.values() if pod not in self.bound]

    def at_rest(self):
        if self.owed:
            self.fault(Fault.IN_VAIN, sorted(pod.name for pod in self.owed))
        started = grouped(self.bound, "group")
        for name, pods in grouped(self._waiting(), "group").items():
            self.seen["gangs that wait at rest"] += 1
            firsts = [gang[:1] for gang in grouped(pods, "gang").values()]
            for claim in firsts if name in started else [quorum_of(pods)]:
                if (gone := self.rules.set_owed(claim, self.bound)) is not None:
                    self.fault(Fault.WAITS, f"{claim} could start by evicting {gone or 'nobody'}")
