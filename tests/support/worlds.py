"""Small random clusters, many of which can share one API server without touching each other.

Two tricks keep them apart. Each world has topology keys of its own, so no affinity term or spread
constraint sees past it. And a probe is sent to one node by a resource that only that node has:
node affinity would do the same, but would also leave spread with a single domain to look at.
"""

import random

from tests.support.manifests import node, pod

NODES = 4
WIDGET = "example.com/widget"
CORDON = "node.kubernetes.io/unschedulable"
EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
POD_LABELS = {"app": ("web", "db"), "tier": ("gold", "tin")}
NODE_LABELS = {"disk": ("ssd", "hdd"), "cores": ("8", "16", "many")}
# What the pods that are there from the start may have: the rest has no bearing on other pods.
LASTING = ("requests", "extended", "anti_affinity", "host_ports")


def surroundings(home):
    """What all worlds share: two namespaces beside `home`, and a source of pod overhead."""
    namespaces = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        for name, labels in _namespaces(home).items()
        if name != home
    ]
    runtime_class = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": home},
        "handler": "heavy",
        "overhead": {"podFixed": {"cpu": "1", "memory": "512Mi"}},
    }
    return [*namespaces, runtime_class]


def _namespaces(home):
    return {home: {}, f"{home}-red": {"team": "red"}, f"{home}-blue": {"team": "blue"}}


class World:
    """Worlds with equal seeds and features differ only in their name and their scheduler.

    Each feature is a method that adds one kind of constraint to a pod's spec.
    """

    def __init__(self, name, seed, features, *, scheduler, home):
        self.name = name
        self._random = random.Random(seed)
        self._features = features
        self._scheduler = scheduler
        self._home = home
        self.nodes = [self._node(index) for index in range(NODES)]
        self.residents = [self._resident(index) for index in range(self._random.randint(3, 6))]
        self.terminating, self.finished = self._random.sample(self.residents, 2)

    def probe(self, number):
        """A pod that can run on one node at most."""
        features = [each for each in self._features if each == self._features[0] or self._odds(0.4)]
        manifest = self._pod(f"probe-{number}", features)
        pin = {"limits": {self._key(f"n{self._random.randrange(NODES)}"): "1"}}
        manifest["spec"]["containers"].append(_container("pin", resources=pin))
        return manifest

    def requests(self, spec):
        def resources(most):
            amounts = {
                "cpu": f"{500 * self._random.randint(1, most)}m",
                "memory": f"{self._random.randint(1, most) / 2}Gi",
            }
            return {self._pick("requests", "limits"): self._some_of(amounts, 0.8)}

        self._add_containers(spec, "sized", lambda init: {"resources": resources(8 if init else 3)})
        if self._odds(0.3):
            spec["runtimeClassName"] = self._home
        if self._odds(0.2):
            # The API server wants these to cover what the containers ask for.
            for container in (*spec["containers"], *spec["initContainers"]):
                container["resources"] = {"requests": {"cpu": "100m", "memory": "1M"}}
            spec["resources"] = resources(8)

    def extended(self, spec):
        def resources(_):
            return {"resources": {"limits": {WIDGET: str(self._random.randint(0, 2))}}}

        self._add_containers(spec, "widgets", resources)

    def pod_count(self, spec):
        """Any pod takes a slot."""

    def taints(self, spec):
        for _ in range(self._random.randint(0, 3)):
            key, effect = self._pick("a", "b", "a", "b", ""), self._pick("", "", *EFFECTS)
            value = {"value": self._pick("x", "")} if key and self._odds(0.6) else None
            spec["tolerations"].append(
                {"key": key, "effect": effect, **(value or {"operator": "Exists"})}
            )

    def cordons(self, spec):
        key, effect = self._pick(CORDON, "other", ""), self._pick("", *EFFECTS)
        spec["tolerations"].append({"key": key, "operator": "Exists", "effect": effect})

    def node_selector(self, spec):
        spec["nodeSelector"] = self._labels(NODE_LABELS, 0.5)

    def node_affinity(self, spec):
        def term():
            expressions = [self._expression(NODE_LABELS) for _ in range(self._pick(0, 1, 1, 2))]
            if self._odds(0.3):
                bound = {
                    "operator": self._pick("Gt", "Lt"),
                    "values": [self._pick("8", "12", "16")],
                }
                expressions.append({"key": "cores", **bound})
            name = f"{self.name}-n{self._random.randrange(NODES)}"
            field = {
                "key": "metadata.name",
                "operator": self._pick("In", "NotIn"),
                "values": [name],
            }
            return {"matchExpressions": expressions, "matchFields": [field] * self._odds(0.25)}

        terms = [term() for _ in range(self._random.randint(1, 3))]
        spec["affinity"]["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": terms}}

    def affinity(self, spec):
        spec["affinity"]["podAffinity"] = {REQUIRED: self._terms(self._pick(1, 1, 2))}

    def anti_affinity(self, spec):
        """A pod with no terms can still be kept away by those of others."""
        spec["affinity"]["podAntiAffinity"] = {REQUIRED: self._terms(self._pick(0, 1, 1, 2))}

    def spread(self, spec):
        def constraint(key):
            required = self._odds(0.9)
            options = {
                "nodeAffinityPolicy": self._pick("Honor", "Ignore"),
                "nodeTaintsPolicy": self._pick("Honor", "Honor", "Ignore"),
                **({"minDomains": self._random.randint(2, 4)} if required else {}),
            }
            return {
                "topologyKey": self._key(key),
                "maxSkew": self._pick(1, 1, 1, 2),
                "whenUnsatisfiable": "DoNotSchedule" if required else "ScheduleAnyway",
                **self._selection("matchLabelKeys"),
                **self._some_of(options, 0.5),
            }

        keys = self._random.sample(("zone", "host"), self._pick(1, 1, 2))
        spec["topologySpreadConstraints"] = [constraint(key) for key in keys]

    def host_ports(self, spec):
        numbers = self._random.sample((80, 81, 82, 83), 4)
        spec["hostNetwork"] = self._odds(0.2)

        def ports(_):
            number = numbers.pop()
            options = {
                "protocol": self._pick("TCP", "UDP"),
                "hostIP": self._pick("10.0.0.1", "10.0.0.2"),
            }
            host = {"hostPort": number} if self._odds(0.8) else {}
            return {"ports": [{"containerPort": number, **host, **self._some_of(options, 0.4)}]}

        self._add_containers(spec, "ports", ports)

    def _node(self, index):
        features = self._features
        topology = {self._key("zone"): self._pick("a", "b"), self._key("host"): str(index)}
        taints = [
            {"key": key, "value": self._pick("x", ""), "effect": self._pick(*EFFECTS)}
            for key in ("a", "b")
            if "taints" in features and self._odds(0.7 if features[0] == "taints" else 0.2)
        ]
        widgets = {WIDGET: str(self._pick(0, 4, 6, 8))} if self._odds(0.9) else {}
        return node(
            f"{self.name}-n{index}",
            gpus=0,
            cpu=self._pick("6", "7500m", "10"),
            memory=self._pick("6Gi", "8G", "10Gi"),
            pods=self._random.randint(1, 4) if features[0] == "pod_count" else 110,
            resources={self._key(f"n{index}"): "100", **widgets},
            labels=self._some_of(topology, 0.93) | self._labels(NODE_LABELS, 0.85),
            taints=taints,
            unschedulable="cordons" in features and self._odds(0.7 if len(features) == 1 else 0.1),
        )

    def _resident(self, index):
        lasting = [each for each in self._features if each in LASTING and self._odds(0.6)]
        manifest = self._pod(f"resident-{index}", lasting)
        manifest["spec"]["nodeName"] = self._pick(*self.nodes)["metadata"]["name"]
        return manifest

    def _pod(self, name, features):
        namespace = self._home if self._odds(0.7) else self._pick(*_namespaces(self._home))
        manifest = pod(
            f"{self.name}-{name}",
            labels=self._labels(POD_LABELS, 0.9),
            metadata={"namespace": namespace},
            scheduler=self._scheduler,
            initContainers=[],
            tolerations=[],
            affinity={},
        )
        for feature in features:
            getattr(self, feature)(manifest["spec"])
        return manifest

    def _add_containers(self, spec, prefix, fields):
        """One container, and up to three init containers of which any may be a sidecar."""
        spec["containers"].append(_container(prefix, **fields(False)))
        for index in range(self._random.randint(0, 3)):
            sidecar = {"restartPolicy": "Always"} if self._odds(0.5) else {}
            container = _container(f"{prefix}-{index}", **sidecar, **fields(not sidecar))
            spec["initContainers"].append(container)

    def _terms(self, count):
        def term():
            scopes = {
                "namespaces": self._random.sample(list(_namespaces(self._home)), 2),
                "namespaceSelector": self._pick({}, {"matchLabels": {"team": "red"}}),
            }
            selection = self._selection(self._pick("matchLabelKeys", "mismatchLabelKeys"))
            key = self._key(self._pick("zone", "host"))
            return {"topologyKey": key, **selection, **self._some_of(scopes, 0.3)}

        return [term() for _ in range(count)]

    def _selection(self, own_keys_field):
        apps = {"app": POD_LABELS["app"]}
        by_label = {"matchLabels": self._labels(apps, 1)}
        by_expression = {"matchExpressions": [self._expression(apps)]}
        any_app = {"matchExpressions": [{"key": "app", "operator": "Exists"}]}
        selector = self._pick(None, {}, *[by_label, by_expression, any_app] * 4)
        if selector is None:
            return {}
        return {"labelSelector": selector, **self._some_of({own_keys_field: ["tier"]}, 0.25)}

    def _expression(self, labels):
        key = self._pick(*labels)
        operator = self._pick("In", "In", "NotIn", "NotIn", "Exists", "DoesNotExist")
        values = self._random.sample(labels[key], self._pick(1, 1, 2)) if "In" in operator else []
        return {"key": key, "operator": operator, "values": values}

    def _labels(self, choices, odds):
        return self._some_of({key: self._pick(*values) for key, values in choices.items()}, odds)

    def _key(self, name):
        return f"{self.name}.example.com/{name}"

    def _some_of(self, fields, odds):
        return {key: value for key, value in fields.items() if self._odds(odds)}

    def _pick(self, *options):
        return self._random.choice(options)

    def _odds(self, odds):
        return self._random.random() < odds


def _container(name, **fields):
    return {"name": name, "image": "main", **fields}
