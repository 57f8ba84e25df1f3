"""Builders for claims, volumes and the objects that CSI drivers publish."""

DRIVER = "disks.example.com"
ZONE = "topology.kubernetes.io/zone"
HOST = "kubernetes.io/hostname"
SELECTED_NODE = "volume.kubernetes.io/selected-node"


def storage_class(name="disks", *, provisioner=DRIVER, mode="WaitForFirstConsumer", zones=()):
    topology = {"matchLabelExpressions": [{"key": ZONE, "values": list(zones)}]}
    return _storage_object(
        "StorageClass",
        name,
        provisioner=provisioner or "kubernetes.io/no-provisioner",
        volumeBindingMode=mode,
        allowedTopologies=[topology] if zones else [],
    )


def claim(name, gib=1, *, access="ReadWriteOnce", metadata=None, **spec):
    """Further keywords, here and for `volume`, are fields of the spec."""
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {
            "storageClassName": "disks",
            "accessModes": [access],
            "resources": {"requests": {"storage": f"{gib}Gi"}},
            **spec,
        },
    }


def volume(name, gib=1, *, on=None, zone=None, access="ReadWriteOnce", metadata=None, **spec):
    """Usable `on` one node, in one `zone`, or anywhere."""
    if on or zone:
        expression = {"key": HOST if on else ZONE, "operator": "In", "values": [on or zone]}
        terms = [{"matchExpressions": [expression]}]
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {
            "storageClassName": "disks",
            "accessModes": [access],
            "capacity": {"storage": f"{gib}Gi"},
            "csi": {"driver": DRIVER, "volumeHandle": name},
            **spec,
        },
    }


def bound_to(volume_name):
    """The patch by which the volume controller completes a claim."""
    return {
        "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
        "spec": {"volumeName": volume_name},
    }


def bound_claim(name, *, access="ReadWriteOnce", **options):
    """A claim, and the volume of the same name that `options` describe."""
    reference = {"namespace": "default", "name": name}
    return [
        volume(name, access=access, claimRef=reference, **options),
        claim(name, access=access, volumeName=name, metadata=bound_to(name)["metadata"]),
    ]


def using(*claims):
    """The `volumes` of a pod."""
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]


def scratch(gib=1):
    """The `volumes` of a pod with a generic ephemeral volume, whose claim is <pod>-scratch."""
    template = {"spec": claim("", gib)["spec"]}
    return [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}}]


def with_own_claims(pods):
    """Make each pod use the claim that has its name."""
    for pod in pods:
        spec = pod["spec"]
        spec["volumes"] = [*spec.get("volumes", ()), *using(pod["metadata"]["name"])]
    return pods


def csi_node(node, limit):
    driver = {"name": DRIVER, "nodeID": node, "allocatable": {"count": limit}}
    return _storage_object("CSINode", node, spec={"drivers": [driver]})


def csi_driver(*, publishes_capacity=True):
    return _storage_object("CSIDriver", DRIVER, spec={"storageCapacity": publishes_capacity})


def capacity(node, gib, **fields):
    return _storage_object(
        "CSIStorageCapacity",
        node,
        storageClassName="disks",
        nodeTopology={"matchLabels": {HOST: node}},
        capacity=f"{gib}Gi",
        **fields,
    )


def attachment(volume_name, node):
    spec = {"attacher": DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume_name}}
    return _storage_object("VolumeAttachment", f"{volume_name}-{node}", spec=spec)


def _storage_object(kind, name, **fields):
    return {"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}, **fields}
