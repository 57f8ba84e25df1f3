"""The model of docs/queues.md, by brute force. It shares no code with the scheduler.

`running` maps each pod to its node's name and its cards. A `claim` is the waiting pods that would
start together. Where the model can be read in two ways, `lenient` takes the reading that allows
more evictions: what the scheduler did is judged leniently, and what it left undone is not.
"""

import itertools
from collections import Counter

from tests.oracle.objects import CARD_GB, CPU, GPU, cost, grouped, quorum_of

PREEMPT, RECLAIM, FAIR_SHARE = "preempt", "reclaim", "fair share"
_OWN = "'s own pods"


class Rules:
    def __init__(self, nodes, queues, *, share_cards):
        self.share_cards = share_cards
        self.nodes = {node.name: node for node in nodes}
        self.queues = {queue.name: queue for queue in queues}
        self.guarantees = {}
        for queue in queues:
            if queue.parent is None:
                self._sum_up(queue)
        self.paths = {name: self._path(name) for name in self.queues}
        self.guaranteed = {key for each in self.guarantees.values() for key in each}

    def _sum_up(self, queue):
        children = [each for each in self.queues.values() if each.parent == queue.name]
        below = sum(map(self._sum_up, children), Counter())
        self.guarantees[queue.name] = Counter(queue.guarantee) | below
        if children:
            self.guarantees[queue.name + _OWN] = self.guarantees[queue.name] - below
        return self.guarantees[queue.name]

    def _path(self, name):
        """The levels that a queue's pods count toward, from the top of the tree."""
        path = [name + _OWN] if name + _OWN in self.guarantees else []
        while name:
            path.insert(0, name)
            name = self.queues[name].parent
        return path

    def _branches(self, taker, giver):
        """The levels of two queues below their parting."""
        shared = len({*self.paths[taker]} & {*self.paths[giver]})
        return self.paths[taker][shared:], self.paths[giver][shared:]

    def _under(self, level, pods):
        return [pod for pod in pods if level in self.paths[pod.queue]]

    # Quota

    def _compare(self, level, claim, running):
        """Of the claim's resources that this level is guaranteed: those within, and those over."""
        guarantee = self.guarantees[level]
        asked, used = cost(claim, guarantee), cost(self._under(level, running), guarantee)
        counted = {key for key in asked if key in guarantee}
        if self.guaranteed - {CPU}:
            counted |= asked.keys() - {CPU}
        over = {key for key in counted if used[key] + asked[key] > guarantee[key]}
        return counted - over, over

    def within(self, level, claim, running):
        inside, over = self._compare(level, claim, running)
        return bool(inside) and not over

    def passed_limits(self, pods):
        return [
            (queue.name, key)
            for queue in self.queues.values()
            for key, most in queue.limit.items()
            if cost(self._under(queue.name, pods), () if key == GPU else [key])[key] > most
        ]

    def may_be_protected(self, claim, running, *, lenient=False):
        protected = [pod for pod in running if pod.protected]
        levels = self.paths[claim[0].queue]
        if not any(self._compare(levels[0], claim, ())) and CPU not in self.guaranteed:
            return True
        if lenient:
            own = [pod for pod in protected if pod.queue == claim[0].queue]
            return any(not self._compare(level, claim, own)[1] for level in levels)
        return all(self.within(level, claim, protected) for level in levels)

    # Room

    def free(self, queue, running):
        """For each node, its free CPUs and the gb of each card that are free for this queue."""
        free = {name: [node.cpus, [CARD_GB] * node.cards] for name, node in self.nodes.items()}
        for pod, (name, cards) in running.items():
            free[name][0] -= pod.cpus
            room = free[name][1]
            emptiest = sorted(range(len(room)), key=lambda card: -room[card])
            for card in cards or emptiest[: -(-pod.gb // CARD_GB)]:
                shares = self.share_cards or pod.queue == queue
                room[card] -= min(pod.gb, CARD_GB) if shares else room[card]
        return free

    def _packs(self, pods, free):
        if not pods:
            return True
        pod, each = pods[0], min(pods[0].gb, CARD_GB)
        for name, (cpus, room) in free.items():
            if cpus < pod.cpus or pod.model not in (None, self.nodes[name].model):
                continue
            roomy = [card for card, gb in enumerate(room) if gb >= each]
            choices = itertools.combinations(roomy, -(-pod.gb // CARD_GB))
            for cards in itertools.islice(choices, None if pod.gb < CARD_GB else 1):
                left = [gb - each * (card in cards) for card, gb in enumerate(room)]
                if self._packs(pods[1:], free | {name: [cpus - pod.cpus, left]}):
                    return True
        return False

    def starts(self, claim, running):
        return (
            not self.passed_limits([*running, *claim])
            and (not claim[0].protected or self.may_be_protected(claim, running))
            and self._packs(claim, self.free(claim[0].queue, running))
        )

    def _lacks(self, claim, running, *, lenient):
        """A gang surely lacks what the cluster does, and may lack what any node or limit does."""
        asked, free = cost(claim), self.free(claim[0].queue, running).values()
        cpus, gb = [each[0] for each in free], [each[1] for each in free]
        if lenient:
            has = {CPU: min(cpus), GPU: min(CARD_GB * room.count(CARD_GB) for room in gb)}
            limited = {key.split("@")[0] for _, key in self.passed_limits([*running, *claim])}
        else:
            has, limited = {CPU: sum(cpus), GPU: sum(map(sum, gb))}, set()
        return {key for key in asked if asked[key] > has[key]} | limited

    # Victims

    def _borrowed(self, victim, levels, left, lacks):
        for level in levels:
            inside, over = self._compare(level, victim, left)
            over = {key.split("@")[0] for key in over}
            if inside - {CPU} or (inside and not over & lacks):
                return False
        return True

    def _is_fair(self, claim, victim, left):
        queue = claim[0].queue
        if not any(self.queues[at].fair_share for at in self.paths[queue] if at in self.queues):
            return False
        key = GPU if cost(claim)[GPU] else CPU
        if key == CPU and cost(victim)[GPU]:
            return False
        takers, givers = self._branches(queue, victim[0].queue)
        for level in givers:
            guarantee = self.guarantees[level]
            keeps = cost(self._under(level, left), guarantee)
            taken = cost(victim, guarantee).keys()
            if any(keeps[each] < guarantee[each] for each in taken - {CPU} or taken):
                return False

        def share(level):
            weight = self.queues[level].weight if level in self.queues else 1
            return cost(self._under(level, [*left, *claim]))[key] / weight

        return share(takers[0]) <= share(givers[0])

    def ground(self, claim, victim, running, left, *, lenient=False):
        """Why `claim` may evict `victim` in a set that leaves `left`, or None."""
        taker, giver = claim[0], victim[0]
        if giver.protected or not taker.evicts:
            return None
        if taker.queue == giver.queue:
            return PREEMPT if taker.priority > giver.priority else None
        takers, givers = self._branches(taker.queue, giver.queue)
        # What could come back first is the victim's quorum.
        lacks = self._lacks(claim, running, lenient=lenient)
        if not self._borrowed(quorum_of(victim), givers, left, lacks):
            return None
        if not (lenient or self.within(takers[0], claim, running)):
            lower = (p for p in left if p.queue == giver.queue and p.priority < giver.priority)
            higher = without(left, [pod for pod in lower if not pod.protected])
            if not self._borrowed(quorum_of(victim), givers, higher, lacks):
                return None
        if self.within(takers[0], claim, left):
            return RECLAIM
        return FAIR_SHARE if self._is_fair(claim, victim, left) else None

    def grounds(self, claim, gone, running, *, lenient=False):
        left = without(running, gone)
        for victim in victims_in(gone, running):
            yield self.ground(claim, victim, running, left, lenient=lenient)

    def smaller_set(self, claim, gone, running):
        """A lawful set that does as well as `gone` with one victim spared, or None."""
        groups = grouped(running, "group")
        for victim in victims_in(gone, running):
            others = [pod for pod in gone if pod not in victim]
            whole = len(victim) == len(groups[victim[0].group])
            for part in _spare_sets(victim) if whole else [()]:
                fewer = [*others, *part]
                lawful = all(self.grounds(claim, fewer, running))
                if lawful and self.starts(claim, without(running, fewer)):
                    return fewer
        return None

    def set_owed(self, claim, running):
        """A lawful set after which `claim` starts within a guarantee, or None."""
        queue = claim[0].queue
        levels = [level for level in self.paths[queue] if self.within(level, claim, ())]
        if not levels or not self.starts(claim, {}):
            return None
        choices = [
            [*_spare_sets(pods), pods]
            for pods in grouped(running, "group").values()
            if claim[0].evicts and not pods[0].protected
            if pods[0].priority < claim[0].priority or pods[0].queue != queue
            if pods[0].queue == queue or self._branches(queue, pods[0].queue)[0][0] in levels
        ]
        for choice in itertools.product(*choices):
            gone = [*itertools.chain(*choice)]
            left = without(running, gone)
            if (
                any(self.within(level, claim, left) for level in levels)
                and self.starts(claim, left)
                and all(each in (PREEMPT, RECLAIM) for each in self.grounds(claim, gone, running))
            ):
                return gone
        return None


def without(running, gone):
    return {pod: place for pod, place in running.items() if pod not in gone}


def victims_in(gone, running):
    """A group that goes whole is one victim. Otherwise each member is one."""
    groups = grouped(running, "group")
    for name, pods in grouped(gone, "group").items():
        yield from [pods] if len(pods) == len(groups[name]) else ([pod] for pod in pods)


def _spare_sets(pods):
    """Each choice of members that a group can lose and still have its quorums, smallest first."""
    for count in range(len(pods) - len(quorum_of(pods)) + 1):
        for part in itertools.combinations(pods, count):
            if len(quorum_of([pod for pod in pods if pod not in part])) == len(quorum_of(pods)):
                yield part
