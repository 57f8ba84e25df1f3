"""Builders with valid defaults, so that a test shows only what matters to it."""

from muster.sandbox.nodes import node_manifest as node

__all__ = [
    "APIS",
    "gang",
    "member_of",
    "node",
    "nodes",
    "owned_by",
    "pod",
    "pod_group",
    "queue",
    "queued_job",
    "resource_quota",
    "slice_of",
    "sliced_node",
]

APIS = {
    "godel": "scheduling.godel.kubewharf.io/v1alpha1",
    "koordinator": "scheduling.sigs.k8s.io/v1alpha1",
    "scheduler-plugins": "scheduling.x-k8s.io/v1alpha1",
    "volcano": "scheduling.volcano.sh/v1beta1",
}


def nodes(count, gpus, **options):
    """n1, n2, and so on."""
    return [node(f"n{number}", gpus=gpus, **options) for number in range(1, count + 1)]


def sliced_node(name, cards=1, *, gb=16, **options):
    """A node that slices its GPUs, which only its labels describe."""
    return node(name, gpus=cards, sliced_gb=gb, **options)


def slice_of(gb, count=1):
    """The `requests` of a pod that wants a slice."""
    return {f"nvidia.com/gpu-{gb}gb": count}


def pod(
    name,
    gpus=0,
    *,
    requests=None,
    labels=None,
    annotations=None,
    metadata=None,
    scheduler="muster",
    **spec,
):
    """Further keywords are fields of the pod's spec, as Kubernetes spells them."""
    amounts = {key: str(value) for key, value in (requests or {}).items()}
    amounts |= {"nvidia.com/gpu": str(gpus)} if gpus else {}
    container = {"name": "main", "image": "main", "resources": {"limits": amounts}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": dict(labels or {}),
            "annotations": dict(annotations or {}),
            **(metadata or {}),
        },
        "spec": {"schedulerName": scheduler, "containers": [container], **spec},
    }


def gang(name, gpus, *, quorum=None, first=0, settings=None, annotations=None, **options):
    """A pod for each entry of `gpus`, called name-0 and so on. `settings` are muster.dev keys."""
    keys = {"pod-group": name, "min-member": str(quorum or len(gpus)), **(settings or {})}
    annotations = {f"muster.dev/{key}": value for key, value in keys.items()} | (annotations or {})
    return [
        pod(f"{name}-{index}", count, annotations=annotations, **options)
        for index, count in enumerate(gpus, start=first)
    ]


def pod_group(dialect, name, min_member, *, annotations=None, metadata=None, **spec):
    return {
        "apiVersion": APIS[dialect],
        "kind": "PodGroup",
        "metadata": {"name": name, "annotations": dict(annotations or {}), **(metadata or {})},
        "spec": {"minMember": min_member, **spec},
    }


def queue(name, **spec):
    """`guarantee` and `limit` may be a number of GPUs."""
    for key in spec.keys() & {"guarantee", "limit"}:
        amounts = spec[key] if isinstance(spec[key], dict) else {"nvidia.com/gpu": spec[key]}
        spec[key] = {resource: str(amount) for resource, amount in amounts.items()}
    return {
        "apiVersion": "muster.dev/v1",
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": spec,
    }


def queued_job(name, queue, template=None, pods=1, *, metadata=None, **spec):
    """A suspended Job that runs `pods` copies of a pod, by default one with one GPU."""
    template = template or pod("", 1)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": {"muster.dev/queue": queue}, **(metadata or {})},
        "spec": {
            "suspend": True,
            "parallelism": pods,
            "completions": pods,
            "template": {
                "metadata": {key: template["metadata"][key] for key in ("labels", "annotations")},
                "spec": template["spec"] | {"restartPolicy": "Never"},
            },
            **spec,
        },
    }


def resource_quota(name, hard, **spec):
    """`hard` may be a number of GPUs."""
    amounts = hard if isinstance(hard, dict) else {"requests.nvidia.com/gpu": hard}
    spec["hard"] = {resource: str(amount) for resource, amount in amounts.items()}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": spec}


def member_of(dialect, name):
    """The keywords for `pod` by which it names a PodGroup."""
    godel = {"godel.bytedance.com/pod-group-name": name}
    return {
        "muster": {"annotations": {"muster.dev/pod-group": name}},
        "godel": {"annotations": godel, "labels": godel},
        "koordinator": {"labels": {"pod-group.scheduling.sigs.k8s.io": name}},
        "scheduler-plugins": {"labels": {"scheduling.x-k8s.io/pod-group": name}},
        "volcano": {"annotations": {"scheduling.k8s.io/group-name": name}},
    }[dialect]


def owned_by(kind, name, uid=None):
    """The `metadata` of a pod that has this controller."""
    owner = {"apiVersion": "v1", "kind": kind, "name": name, "uid": uid or name, "controller": True}
    return {"ownerReferences": [owner]}
