"""Seeded small clusters, trees of queues and workloads."""

import random
from dataclasses import dataclass, field

from tests.oracle.objects import CARD_GB, CPU, GPU, PRODUCT
from tests.support.manifests import node, pod, queue, slice_of

TREES = [
    {"a": None, "b": None},
    {"a": None, "b": None, "c": None},
    {"org": None, "a": "org", "b": "org", "c": None},
    {"org": None, "dept": "org", "a": "dept", "b": "org", "c": None},
    {"org": None, "a": "org", "b": "org", "lab": None, "c": "lab"},
]
MODELS = ["H100", "T4"]


@dataclass
class Workload:
    """A plain pod, a gang or a gang group, with an owner that replaces its pods."""

    name: str
    queue: str
    gangs: dict  # The gb of each member, by the gang's name.
    quorum: int | None  # If not all of a gang's members.
    cpus: int
    protected: bool
    spec: dict
    pods: dict = field(default_factory=dict)  # The latest pod for each member.
    made: int = 0

    def missing_pods(self, exists):
        for gang, sizes in self.gangs.items():
            for index, gb in enumerate(sizes):
                if not exists(self.pods.get((gang, index))):
                    self.pods[gang, index] = f"{gang}-{self.made}"
                    self.made += 1
                    yield self._pod(self.pods[gang, index], gang, gb)

    @property
    def is_plain(self):
        return sum(map(len, self.gangs.values())) == 1

    def _pod(self, name, gang, gb):
        keys = {"preemptible": "false"} if self.protected else {}
        if not self.is_plain:
            keys |= {"pod-group": gang, "min-member": str(self.quorum or len(self.gangs[gang]))}
        if len(self.gangs) > 1:
            keys["gang-group"] = ",".join(self.gangs)
        return pod(
            name,
            gb // CARD_GB,
            requests={CPU: self.cpus} | (slice_of(gb) if gb % CARD_GB else {}),
            labels={"muster.dev/queue": self.queue},
            annotations={f"muster.dev/{key}": value for key, value in keys.items()},
            **self.spec,
        )

    def __str__(self):
        gangs = (f"{name}{[gb / CARD_GB for gb in sizes]}" for name, sizes in self.gangs.items())
        notes = [f"GPUs {' '.join(gangs)}", f"{self.cpus} CPUs each"]
        notes += [f"quorum {self.quorum}"] * bool(self.quorum) + ["protected"] * self.protected
        notes += [f"{key} {value}" for key, value in self.spec.items()]
        return f"{self.name} in {self.queue} ({', '.join(notes)})"


class Scenario:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.kind = chance.choice(["cards", "cards", "cards", "slices", "cpus", "models"])
        self.reserves = chance.random() < 0.5
        self.lingers = chance.random() < 0.4
        self.tree = chance.choice(TREES)
        sizes = [1, 2] if self.kind == "slices" else [1, 2, 2, 3, 4]
        cards = [chance.choice(sizes) for _ in range(chance.randint(1, 3))]
        self.cards = cards if sum(cards) <= 8 else cards[:2]
        self.nodes = [self._node(at, count) for at, count in enumerate(self.cards)]
        self._fair = chance.random() < 0.4
        self.queues = [self._queue(name, parent) for name, parent in self.tree.items()]
        self.workloads = [self._workload(f"w{at}") for at in range(chance.randint(5, 10))]
        self.share_cards = self.kind == "slices" and chance.random() < 0.6

    def _node(self, at, cards):
        options = {
            "slices": {"sliced_gb": CARD_GB},
            "cpus": {"cpu": str(self.chance.choice([3, 4, 6]))},
            "models": {"labels": {PRODUCT: MODELS[at % 2]}},
        }
        return node(f"n{at + 1}", gpus=cards, **options.get(self.kind, {}))

    def _queue(self, name, parent):
        chance, capacity = self.chance, sum(self.cards)
        is_leaf = name not in self.tree.values()
        guarantee, limit = {}, {}
        if chance.random() < (0.6 if is_leaf else 0.4):
            guarantee[GPU] = chance.randint(1, capacity // 2 + 1)
            if self.kind == "slices" and chance.random() < 0.4:
                guarantee[GPU] -= 0.5
        if chance.random() < 0.25:
            limit[GPU] = chance.randint(1, capacity)
        # The model does not say what a parent makes of children with different kinds of guarantee.
        other = {"cpus": CPU, "models": f"{GPU}@{MODELS[0]}"}.get(self.kind)
        if other and is_leaf and not parent and chance.random() < 0.6:
            guarantee[other] = chance.randint(1, 4 if other == CPU else self.cards[0])
        if other and chance.random() < 0.15:
            limit[other] = chance.randint(1, 4)
        spec = {
            "parent": parent,
            "guarantee": guarantee,
            "limit": limit,
            "weight": chance.choice([None, None, 2, 3]),
            "reclaim": self._fair and chance.random() < 0.6 and "FairShare",
        }
        return queue(name, **{key: value for key, value in spec.items() if value})

    def _workload(self, name):
        chance = self.chance
        sizes = [CARD_GB] * 4 + [2 * CARD_GB] * (max(self.cards) > 1)
        sizes += {"slices": [4, 8, 8, 8, 12, 12], "cpus": [0, 0]}.get(self.kind, [])
        shape = chance.choice(["pod"] * 5 + ["gang", "mixed", "elastic", "elastic", "group"])
        size, count = chance.choice(sizes), chance.randint(2, 3)
        gangs = {
            "pod": {name: [size]},
            "mixed": {name: [chance.choice(sizes) for _ in range(count)]},
            "group": {f"{name}p": [size], f"{name}q": [chance.choice(sizes)] * (count - 1)},
        }.get(shape, {name: [size] * count})
        spec = {"priority": chance.choice([0, 0, 1, 2])}
        if chance.random() < 0.08:
            spec["preemptionPolicy"] = "Never"
        if self.kind == "models":
            spec["nodeSelector"] = {PRODUCT: chance.choice(MODELS[: len(self.cards)])}
        leaves = [each for each in self.tree if each not in self.tree.values()]
        return Workload(
            name,
            chance.choice([*leaves * 3, *self.tree]),
            gangs,
            chance.randint(1, count - 1) if shape == "elastic" else None,
            chance.choice([1, 1, 2, 3]) if self.kind == "cpus" else 1,
            chance.random() < 0.1,
            spec,
        )

    def __str__(self):
        lines = [f"{self.kind}; reserve is {'on' if self.reserves else 'off'}"]
        lines += ["queues share cards"] * self.share_cards
        for each in self.nodes:
            has, labels = each["status"]["allocatable"], each["metadata"]["labels"]
            model = f" ({labels[PRODUCT]})" if self.kind == "models" else ""
            lines.append(
                f"node {each['metadata']['name']}: {has[GPU]} GPUs{model}, {has[CPU]} CPUs"
            )
        lines += [f"queue {each['metadata']['name']}: {each['spec']}" for each in self.queues]
        return "\n".join(lines)
