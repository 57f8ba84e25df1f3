"""PodGroups as their adapters read them, and the objects of KAI, Kueue and Volcano's topology."""

import msgspec

from muster.kube.dialects.membership import ADAPTERS
from muster.model.wire import timestamp
from tests.support.manifests import APIS, node, pod, pod_group

KUEUE = "kueue.x-k8s.io"
SUBGROUP = "kai.scheduler/subgroup-name"
NOW = 1_800_000_000
CRD_DIALECTS = [str(dialect) for dialect in ADAPTERS if dialect in APIS]


def read_group(dialect, min_member=2, *, status=None, metadata=None, **options):
    metadata = {"namespace": "team", "creationTimestamp": timestamp(NOW), **(metadata or {})}
    manifest = pod_group(dialect, "g", min_member, metadata=metadata, **options)
    return ADAPTERS[dialect].read_pod_group(msgspec.json.encode(manifest | {"status": status}))


def custom(api_version, kind, name, spec, **metadata):
    header = {"apiVersion": api_version, "kind": kind}
    return header | {"metadata": {"name": name, **metadata}, "spec": spec}


def racked(**gpus):
    """A node with one GPU for each place: `a1=2` is a1-0 and a1-1, in rack 1 of block a."""
    return [
        node(f"{rack}-{at}", gpus=1, labels={"block": rack[0], "rack": rack[1:]})
        for rack, count in gpus.items()
        for at in range(count)
    ]


def racks_of(places, prefix=""):
    """The racks of `racked` nodes that hold the pods whose names start with `prefix`."""
    return {at.rpartition("-")[0] for name, at in places.items() if name.startswith(prefix)}


def kai_group(name, **spec):
    return custom("scheduling.run.ai/v2alpha2", "PodGroup", name, spec)


def kai_pods(group, annotations=None, **sizes):
    """For each keyword, that many pods in the sub-group of that name: g-a-0, g-a-1 and so on."""
    annotations = {"pod-group-name": group, **(annotations or {})}
    return [
        pod(f"{group}-{name}-{at}", 1, annotations=annotations, labels={SUBGROUP: name})
        for name, size in sizes.items()
        for at in range(size)
    ]


def kai_topology(name="dc"):
    levels = [{"nodeLabel": "block"}, {"nodeLabel": "rack", "alias": "leaf"}]
    return custom("kai.scheduler/v1alpha1", "Topology", name, {"levels": levels})


def hyper_node(name, tier, *selectors, of="Node", **spec):
    """A selector is an exact name, a pattern that starts with ^, or a dict of labels."""

    def selector(each):
        if isinstance(each, dict):
            return {"labelMatch": {"matchLabels": each}}
        return (
            {"regexMatch": {"pattern": each}} if each[0] == "^" else {"exactMatch": {"name": each}}
        )

    spec |= {"tier": tier, "members": [{"type": of, "selector": selector(e)} for e in selectors]}
    return custom("topology.volcano.sh/v1alpha1", "HyperNode", name, spec)


def kueue_pods(name, count, *, annotations=None, **options):
    """One of Kueue's groups of plain pods."""
    labels = {f"{KUEUE}/queue-name": "main", f"{KUEUE}/pod-group-name": name}
    annotations = {f"{KUEUE}/pod-group-total-count": str(count), **(annotations or {})}
    return [
        pod(f"{name}-{at}", 1, labels=labels, annotations=annotations, **options)
        for at in range(count)
    ]


def pinned_to(node_name):
    """The one write by which Kueue pins a pod and lifts its gate."""
    selector = {"kubernetes.io/hostname": node_name}
    return {"spec": {"schedulingGates": None, "nodeSelector": selector}}
