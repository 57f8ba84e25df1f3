"""Seeded cases of one node, its devices, the claims that have some, and a pod's new claims.

A case's class selects no device of another case that its node reaches, so many fit in one cluster.
"""

import random
from uuid import UUID

from tests.support.manifests import node
from tests.support.resource_api import (
    device,
    device_class,
    opaque,
    resource_claim,
    resource_slice,
    taint_rule,
    wanted,
)

FEATURES = ("selectors", "constraints", "alternatives", "pools", "partitions", "shares", "taints")
_RULE_OUT = {"taints", "constraints"}

# Each expression, in which A and C stand for the driver's attributes and capacities, and what it
# means for a device's plain values.
SELECTORS = {
    "A.model == 'h100'": lambda d: d["model"] == "h100",
    "A.model.upperAscii().startsWith('A')": lambda d: d["model"][0] == "a",
    "A.model.matches('^(h100|l4)$')": lambda d: d["model"] != "a100",
    "A.index in [0, 2, 3]": lambda d: d["index"] in (0, 2, 3),
    "has(A.numa) && A.numa == 0": lambda d: d.get("numa") == 0,
    "A.?numa.orValue(1) == 1": lambda d: d.get("numa", 1) == 1,
    "cel.bind(g, A, g.index > 0 && g.model != 'l4')": lambda d: d["index"] and d["model"] != "l4",
    "A.cuda.isGreaterThan(semver('8.0.0'))": lambda d: d["cuda"] in ("9.0.0", "10.0.0"),
    "A.cuda.compareTo(semver('8.0.0')) >= 0": lambda d: d["cuda"] != "8.0.0-rc.1",
    "C.memory.compareTo(quantity('40Gi')) >= 0": lambda d: d["memory"] >= 40,
    "C.memory.isLessThan(quantity('1Gi').add(quantity('40960Mi')))": lambda d: d["memory"] <= 40,
    "C.memory == quantity('81920Mi')": lambda d: d["memory"] == 80,
    "!has(device.attributes['other.example.com'].model)": lambda d: True,
    "'example.com' in device.attributes && device.attributes['example.com'].root == 'r0'": (
        lambda d: d.get("example.com/root") == "r0"
    ),
    "A.exists(name, name == 'numa')": lambda d: "numa" in d,
}
POLICIES = [
    None,
    {"default": "10Gi", "validRange": {"min": "10Gi", "step": "10Gi", "max": "30Gi"}},
    {"default": "20Gi", "validRange": {"min": "15Gi"}},
    {"default": "10Gi", "validValues": ["10Gi", "25Gi"]},
]
PARTITIONS = {"whole": (0, 1, 2, 3), "low": (0, 1), "high": (2, 3), "q0": (0,), "q3": (3,)}
TOLERATIONS = [
    {"operator": "Exists"},
    {"key": "example.com/hot", "operator": "Exists"},
    {"key": "example.com/hot", "operator": "Equal", "value": "very"},
    {"key": "example.com/old", "operator": "Exists", "effect": "NoSchedule"},
    {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60},
]


class Case:
    """Cases with one seed and the same first feature differ only in their names.

    A `comparable` case keeps clear of the bugs of kube-scheduler 1.34, each named where it is.
    """

    def __init__(self, name, seed, feature, *, comparable=False):
        self._random, self._comparable = random.Random(seed), comparable
        features = {feature, *self._random.sample(FEATURES, self._random.randint(0, 3))}
        # It keeps the counters of a partition that a taint or a constraint has ruled out.
        if comparable and "partitions" in features:
            features -= {"partitions"} if feature in _RULE_OUT else _RULE_OUT
        self._features = features
        # Muster counts NVIDIA's devices as GPUs, which must not change where a pod fits.
        counted = "pools" not in features and self._chance(0.25)
        self.name, self.driver = name, "gpu.nvidia.com" if counted else f"{name}.example.com"
        self.meanings = {self._spelt(text): meaning for text, meaning in SELECTORS.items()}
        self.node = node(name, labels={"case": name})
        of_class = f"device.driver == '{self.driver}'", self._spelt("has(A.type)")
        self.device_class = device_class(name, *of_class)
        if self._chance(0.3):
            self.device_class["spec"]["config"] = [opaque(self.driver, of="class")]
        self.slices = []
        self.taint_rules = []
        self.reachable = []  # Each device that the node may be given, with its pool's name.
        self.incomplete = False
        self._publish()
        self.resident = self._resident()
        count = self._random.choice([1, 1, 2])
        self.claims = [self._claim(f"{name}-{n}", 3 - count) for n in range(count)]

    def _chance(self, probability, feature=None):
        return feature in (None, *self._features) and self._random.random() < probability

    def _spelt(self, text):
        for letter, field in (("A", "attributes"), ("C", "capacity")):
            for follower in ".,":
                text = text.replace(letter + follower, f"device.{field}['{self.driver}']{follower}")
        return text

    def _device(self, name, index, gib=None, counters=None):
        choice = self._random.choice
        attributes = {
            "type": "gpu" if not counters or name.endswith("whole") else "mig",
            "index": index,
            "uuid": name,
            "model": choice(["h100", "h100", "a100", "l4"]),
            "cuda": {"version": choice(["8.0.0-rc.1", "8.0.0", "9.0.0", "10.0.0"])},
        }
        if self._chance(0.85):
            attributes["numa"] = choice([0, 1])
        if self._chance(0.85):
            attributes["example.com/root"] = choice(["r0", "r1", "r2"])
        memory, fields = {"value": f"{gib or choice([40, 80])}Gi"}, {}
        if not counters and self._chance(0.7, "shares"):
            fields["allowMultipleAllocations"] = True
            memory |= {"requestPolicy": policy} if (policy := choice(POLICIES)) else {}
        if self._chance(0.5, "taints"):
            key, effect = choice(["hot", "old"]), choice(["NoSchedule", "NoExecute"])
            value = choice(["very", "slightly"])
            fields["taints"] = [{"key": f"example.com/{key}", "value": value, "effect": effect}]
        capacity = {"memory": memory}
        return device(name, capacity=capacity, counters=counters, fields=fields, **attributes)

    def _slice(self, name, devices, pool, reachable=True, **spec):
        # For a request's nth device, kube-scheduler also checks the capacity of the slice's nth,
        # and crashes if there is none. So slices start with large devices outside the class.
        fields = {"nodeName": self.name} if "perDeviceNodeSelection" in spec else {}
        large = [device(f"large-{n}", capacity={"memory": "1Ti"}, fields=fields) for n in range(6)]
        listed = large * self._comparable + devices
        self.slices.append(resource_slice(name, listed, driver=self.driver, pool=pool, **spec))
        for each in devices if reachable else ():
            self.reachable.append((pool["name"], dict(each)))
            if "taints" in each and self._chance(0.3):
                where = {"driver": self.driver, "pool": pool["name"], "device": each["name"]}
                rule = taint_rule(f"{name}-{each['name']}", *each.pop("taints"), where)
                self.taint_rules.append(rule)

    def _selector(self, value):
        expression = {"key": "case", "operator": "In", "values": [value]}
        return {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}

    def _publish(self):
        name, choice = self.name, self._random.choice
        pool = {"name": name, "generation": 2}
        if "partitions" in self._features:
            cards = [f"card-{n}" for n in range(choice([1, 1, 2]))]
            devices = [
                self._device(f"{card}-{part}", n, 20 * len(used), {card: _quarters(used)})
                for card in cards
                for n, (part, used) in enumerate(PARTITIONS.items())
            ]
            counters = {card: _quarters(PARTITIONS["whole"]) for card in cards}
            self._slice(name, devices, pool, counters=counters)
        else:
            most = 3 if self._features & {"pools", "shares"} else 6
            devices = [self._device(f"gpu-{n}", n) for n in range(self._random.randint(2, most))]
            self.incomplete = self._chance(0.2, "pools")
            pool["resourceSliceCount"] = 1 + self.incomplete
            self._slice(name, devices, pool)
        if self._chance(0.5, "pools"):
            old = [self._device(f"old-{n}", n) for n in range(3)]
            stale = f"{name}-{choice(['a', 'z'])}"
            self._slice(stale, old, {"name": name}, reachable=False, nodeName=name)
        if self._chance(0.8, "pools"):
            near = [{"nodeSelector": self._selector(name)}, {"nodeName": name}]
            near += [{"allNodes": True}] * self._chance(0.4)  # Every other case's node has these.
            far = [{"nodeSelector": self._selector("none")}, {"nodeName": "none"}]
            devices, pool = [self._device(f"far-{n}", n) for n in range(2)], {"name": f"{name}-far"}
            if self._chance(0.5):
                where = choice(near + far)
                self._slice(pool["name"], devices, pool, where in near, **where)
            else:
                self._slice(pool["name"], devices, pool, False, perDeviceNodeSelection=True)
                for each in devices:
                    each |= (where := choice(near + far))
                    self.reachable += [(pool["name"], each)] * (where in near)

    def _resident(self):
        """A claim that another scheduler has allocated, or None."""
        results, cards = [], set()
        for pool, each in self.reachable:
            sets = {use["counterSet"] for use in each.get("consumesCounters", ())}
            shareable = each.get("allowMultipleAllocations")
            if self._chance(0.6 if shareable else 0.2) and not sets & cards:
                cards |= sets
                result = {"request": "a", "driver": self.driver, "pool": pool}
                result["device"] = each["name"]
                if shareable:
                    result["shareID"] = str(UUID(int=self._random.getrandbits(128), version=4))
                    result["consumedCapacity"] = {"memory": self._random.choice(["10Gi", "30Gi"])}
                elif self._chance(0.15):
                    result["adminAccess"] = True
                results.append(result)
        if not results:
            return None
        claim = resource_claim(f"{self.name}-resident", wanted(len(results), of=self.name))
        return claim | {"status": {"allocation": {"devices": {"results": results}}}}

    def _wanted(self, single, all_allowed, admin_allowed):
        choice = self._random.choice
        expressions = [choice(list(self.meanings)) for _ in "12" if self._chance(0.4, "selectors")]
        fields = {}
        if self._chance(0.85, "shares"):
            fields["capacity"] = {"requests": {"memory": f"{choice([5, 12, 22, 30, 50])}Gi"}}
        if self._chance(0.6, "taints"):
            fields["tolerations"] = [choice(TOLERATIONS)]
        if admin_allowed and self._chance(0.1):
            fields["adminAccess"] = True
        # With `All`, kube-scheduler's check of the wrong device is its only one, so it overcommits.
        all_allowed &= not (self._comparable and "shares" in self._features)
        count = "All" if all_allowed and self._chance(0.12) else choice([1, 1, 1, 2, 2, 3])
        return wanted(1 if single else count, *expressions, of=self.name, **fields)

    def _claim(self, name, most_requests):
        choice = self._random.choice
        constrained = self._chance(0.85, "constraints")
        kind = choice(["matchAttribute", "matchAttribute", "distinctAttribute"])
        # Under distinctAttribute, kube-scheduler only keeps two requests off the same device.
        single = self._comparable and constrained and kind == "distinctAttribute"
        requests, names = [], []
        for letter in "ab"[: self._random.randint(1, most_requests)]:
            names.append(letter)
            if self._chance(0.7, "alternatives"):
                # kube-scheduler fails a pod outright if one alternative cannot have `All`.
                all_allowed = not (constrained or self.incomplete)
                # It also loses track of which alternative it is at, if a later one has `All`.
                allowed = all_allowed, all_allowed and not self._comparable
                requests.append([self._wanted(single, each, False) for each in allowed])
                names.append(f"{letter}/{choice(['x0', 'x1'])}")
            else:
                requests.append(self._wanted(single, True, True))
        more = {}
        if constrained:
            attribute = choice([f"{self.driver}/numa", f"{self.driver}/model", "example.com/root"])
            attribute = f"{self.driver}/uuid" if single else attribute
            among = {"requests": [choice(names)]} if self._chance(0.3) else {}
            more["constraints"] = [{kind: attribute, **among}]
        if self._chance(0.3):
            more["config"] = [opaque(self.driver, of="claim") | {"requests": [choice(names)]}]
        return resource_claim(name, *requests, **more)


def _quarters(used):
    return {"memory": f"{20 * len(used)}Gi"} | {f"quarter-{n}": 1 for n in used}
