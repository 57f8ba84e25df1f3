"""Gives nodes and pods the size that they have in a cluster that is in use."""

import copy
import hashlib

VARIABLES, NODE_LABELS, IMAGES = 50, 60, 50
TIME = "2026-01-01T00:00:00Z"

_FEATURE = "feature.node.kubernetes.io/cpu-cpuid.FLAG"
_TOKEN = {
    "sources": [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]
}
_VOLUMES = {
    "shared-memory": {"emptyDir": {"medium": "Memory"}},
    "settings": {"configMap": {"name": "settings"}},
    "credentials": {"secret": {"secretName": "credentials"}},
    "kube-api-access": {"projected": _TOKEN},
}
_CONDITIONS = "PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady"


def real_node(node):
    node = copy.deepcopy(node)
    labels = node["metadata"]["labels"]
    labels |= {f"{_FEATURE}{number}": "true" for number in range(NODE_LABELS - len(labels))}
    images = (f"images.example.com/platform/image-{number}" for number in range(IMAGES))
    node["status"]["images"] = [
        {"names": [f"{each}@sha256:{_digest(each)}", f"{each}:v1"], "sizeBytes": 900_000_000}
        for each in images
    ]
    node["status"]["conditions"] += [
        {"type": f"{each}Pressure", "status": "False", "lastHeartbeatTime": TIME}
        for each in ("Memory", "Disk", "PID")
    ]
    return node


def real_pod(pod):
    """With a second container. Each has 50 variables, one of which differs from pod to pod."""
    pod = copy.deepcopy(pod)
    metadata, spec = pod["metadata"], pod["spec"]
    standard = ("name", "instance", "version", "component", "part-of")
    metadata["labels"] = {f"app.kubernetes.io/{key}": "trainer" for key in standard} | metadata.get(
        "labels", {}
    )
    small = {"requests": {"cpu": "100m", "memory": "128Mi"}}
    spec["containers"].append({"name": "exporter", "image": "exporter", "resources": small})
    variables = [{"name": "WORKER", "value": metadata["name"]}]
    variables += [
        {"name": f"TRAINER_SETTING_{number}", "value": _digest(str(number))[:24]}
        for number in range(1, VARIABLES)
    ]
    mounts = [{"name": name, "mountPath": f"/mnt/{name}"} for name in _VOLUMES]
    for container in spec["containers"]:
        container |= {"command": ["python", "-m", "main"], "env": variables, "volumeMounts": mounts}
    spec["serviceAccountName"] = "default"
    spec["volumes"] = [{"name": name, **source} for name, source in _VOLUMES.items()]
    return pod


def running_status(pod, *, ready=True):
    """What a kubelet reports of a pod, as the API server returned it, beside `PodScheduled`."""
    state = "True" if ready else "False"
    return {
        "phase": "Running",
        "startTime": TIME,
        "hostIP": "10.0.0.1",
        "hostIPs": [{"ip": "10.0.0.1"}],
        "podIP": "10.244.0.2",
        "podIPs": [{"ip": "10.244.0.2"}],
        "conditions": [
            {"type": each, "status": state if "Ready" in each else "True"}
            | {"lastTransitionTime": TIME}
            for each in _CONDITIONS
        ],
        "containerStatuses": [
            {
                "name": each["name"],
                "image": each["image"],
                "imageID": f"images.example.com/{each['image']}@sha256:{_digest(each['image'])}",
                "containerID": f"containerd://{_digest(pod['metadata']['name'] + each['name'])}",
                "ready": ready,
                "started": True,
                "restartCount": 0,
                "state": {"running": {"startedAt": TIME}},
                "allocatedResources": each["resources"]["requests"],
                "resources": each["resources"],
                "volumeMounts": each["volumeMounts"],
            }
            for each in pod["spec"]["containers"]
        ],
    }


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()
