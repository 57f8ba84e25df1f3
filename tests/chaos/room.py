"""The checker's own arithmetic: what pods take of nodes, cards and queues, and what would fit.

It knows only what the workload uses: whole CPUs, GPUs, slices, one claim from a template called
gpus-COUNT, a node selector and queue limits.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

GPU = "nvidia.com/gpu"
_MOVE = re.compile(r"moved it to make room for (?:gang \S+/|a gang of the )(.+?)\.(?!\S)")


@dataclass(frozen=True)
class Pod:
    uid: str
    namespace: str
    name: str
    job: str
    gang: str
    quorum: int
    queue: str
    priority: int
    selector: dict
    cpu: int
    gpus: int
    slice_gb: int
    claimed: int  # GPUs.
    claim: str | None  # None until the claim controller has made it.
    node: str
    cards: tuple
    epoch: int | None
    finished: bool
    grace: int | None  # Of the request that is deleting it.
    disruption: str | None
    moved_for: str | None  # For whom Muster says that it moves the pod: a gang, or its queue.
    owned: bool
    nominated: bool
    repairs: bool  # It has a repair-timeout.

    @classmethod
    def of(cls, manifest):
        metadata, spec, status = manifest["metadata"], manifest["spec"], manifest["status"]
        notes, asks = metadata.get("annotations", {}), spec["containers"][0]["resources"]["limits"]
        sizes = (re.fullmatch(rf"{GPU}-(\d+)gb", name) for name in asks)
        reasons = {each["type"]: each.get("reason") for each in status.get("conditions", ())}
        messages = " ".join(each.get("message", "") for each in status.get("conditions", ()))
        move = _MOVE.search(messages)
        templates = (each["resourceClaimTemplateName"] for each in spec.get("resourceClaims", ()))
        claims = (each["resourceClaimName"] for each in status.get("resourceClaimStatuses", ()))
        return cls(
            uid=metadata["uid"],
            namespace=metadata.get("namespace", ""),
            name=metadata["name"],
            job=metadata["labels"]["job"],
            gang=notes.get("muster.dev/pod-group", metadata["name"]),
            quorum=int(notes.get("muster.dev/min-member", 1)),
            queue=metadata["labels"]["muster.dev/queue"],
            priority=spec.get("priority", 0),
            selector=spec.get("nodeSelector", {}),
            cpu=int(asks.get("cpu", 0)),
            gpus=int(asks.get(GPU, 0)),
            slice_gb=sum(int(size[1]) * int(asks[size[0]]) for size in sizes if size),
            claimed=sum(int(each.removeprefix("gpus-")) for each in templates),
            claim=next(claims, None),
            node=spec.get("nodeName", ""),
            cards=tuple(filter(None, notes.get("muster.dev/gpu", "").split(","))),
            epoch=json.loads(notes.get("muster.dev/placement", "{}")).get("epoch"),
            finished=status["phase"] in ("Succeeded", "Failed"),
            grace=metadata.get("deletionGracePeriodSeconds"),
            disruption=reasons.get("DisruptionTarget"),
            moved_for=move and move[1],
            owned=bool(metadata.get("ownerReferences")),
            nominated=bool(status.get("nominatedNodeName")),
            repairs="muster.dev/repair-timeout" in notes,
        )

    @property
    def takes_room(self):
        return bool(self.node) and not self.finished

    @property
    def counts(self):
        return self.takes_room and self.grace is None

    @property
    def pending(self):
        return not self.node and self.grace is None


class Room:
    """A node that is deleted keeps its size here, since it comes back as it was."""

    def __init__(self, card_gb):
        self.nodes = {}
        self.queues = {}
        self.devices = Counter()  # By node.
        self._card_gb = card_gb

    def overfull(self, pods):
        """Each node, card or queue that these pods overfill, and by how much."""
        use, bounds = Counter(), {}
        for pod in pods:
            for place, amount, bound in self._charges(pod):
                use[place] += amount
                bounds[place] = bound
        return {place: use[place] - bounds[place] for place in use if use[place] > bounds[place]}

    def fits(self, pod, count, others):
        """Whether `count` pods like this one have room beside the others."""
        for place, amount, bound in self._queue_charges(pod):
            theirs = (a for each in others for p, a, _ in self._queue_charges(each) if p == place)
            if sum(theirs) + count * amount > bound:
                return False
        return count <= sum(
            self._places(pod, node, [each for each in others if each.node == name])
            for name, node in self.nodes.items()
            if pod.selector.items() <= node["metadata"]["labels"].items()
        )

    def _places(self, pod, node, there):
        has = node["status"]["allocatable"]
        places = [(int(has["cpu"]) - sum(each.cpu for each in there)) // pod.cpu]
        if pod.gpus:
            shared = {each.cards for each in there if each.slice_gb}
            taken = sum(each.gpus for each in there) + len(shared)
            places.append((int(has.get(GPU, 0)) - taken) // pod.gpus)
        if pod.claimed:
            free = self.devices[node["metadata"]["name"]] - sum(each.claimed for each in there)
            places.append(free // pod.claimed)
        if pod.slice_gb:
            cards = [[e for e in there if str(at) in e.cards] for at in range(_sliced_cards(node))]
            places.append(
                sum(
                    (self._card_gb - sum(each.slice_gb for each in on)) // pod.slice_gb
                    for on in cards
                    if all(each.slice_gb and each.queue == pod.queue for each in on)
                )
            )
        return max(min(places), 0)

    def _charges(self, pod):
        node = self.nodes[pod.node]
        has, cards = node["status"]["allocatable"], _sliced_cards(node)
        yield f"node {pod.node} cpu", pod.cpu, int(has["cpu"])
        yield f"node {pod.node} gpus", pod.gpus, int(has.get(GPU, 0))
        for card in pod.cards:
            size = self._card_gb * (int(card) < cards)
            yield f"card {pod.node}/{card}", pod.slice_gb or self._card_gb, size
        if len(pod.cards) != (1 if pod.slice_gb else pod.gpus if cards else 0):
            yield f"card {pod.node}/unnamed", 1, 0
        yield from self._queue_charges(pod)

    def _queue_charges(self, pod):
        cost = {"cpu": pod.cpu, GPU: pod.gpus + pod.claimed + Fraction(pod.slice_gb, self._card_gb)}
        name = pod.queue
        while name:
            spec = self.queues[name]["spec"]
            for resource, limit in spec.get("limit", {}).items():
                if cost[resource]:
                    yield f"queue {name} {resource}", cost[resource], int(limit)
            name = spec.get("parent")


def _sliced_cards(node):
    return int(node["metadata"]["labels"].get("nvidia.com/gpu.count", 0))
