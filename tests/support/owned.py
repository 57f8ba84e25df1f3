"""The objects and pods that operators make, for tests that choose the order of their arrival."""

import copy

from tests.support.core import Core
from tests.support.operators import template_of

JOB_SET, LWS = "jobset.sigs.k8s.io/", "leaderworkerset.sigs.k8s.io/"
KUBEFLOW = "training.kubeflow.org/"


def cluster(*manifests, **options):
    return Core(*manifests, gangs_from_owners=True, **options)


def child_of(parent):
    """The `metadata` of an object that has this controller, which is given a UID if it has none."""
    metadata = parent["metadata"]
    uid = metadata.setdefault("uid", f"{parent['kind']}-{metadata['name']}")
    owner = {key: parent[key] for key in ("apiVersion", "kind")}
    return {"ownerReferences": [owner | {"name": metadata["name"], "uid": uid, "controller": True}]}


def pod_of(parent, name, template, labels=None, annotations=None):
    made = copy.deepcopy(template) | {"apiVersion": "v1", "kind": "Pod"}
    made["metadata"]["labels"] |= labels or {}
    made["metadata"]["annotations"] |= annotations or {}
    made["metadata"] |= {"name": name, **child_of(parent)}
    return made


def job_of(parent, name, spec, labels=None):
    metadata = {"name": name, "labels": labels or {}, **child_of(parent)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def jobs_of(job_set, *roles, attempt=0, indexes=None):
    """The Jobs of these roles, or of all, each followed by its pods."""
    made, name = [], job_set["metadata"]["name"]
    for role in job_set["spec"]["replicatedJobs"]:
        spec = role["template"]["spec"]
        for number in range(role["replicas"] if not roles or role["name"] in roles else 0):
            keys = {"jobset-name": name, "replicatedjob-name": role["name"]}
            keys |= {"job-index": number, "restart-attempt": attempt}
            labels = {f"{JOB_SET}{key}": str(text) for key, text in keys.items()}
            job = job_of(job_set, f"{name}-{role['name']}-{number}{'r' * attempt}", spec, labels)
            made.append(job)
            for index in indexes or range(spec["parallelism"]):
                rank = {"batch.kubernetes.io/job-completion-index": str(index)}
                pod_name = f"{job['metadata']['name']}-{index}"
                made.append(pod_of(job, pod_name, spec["template"], labels | rank))
    return made


def only(kind, manifests):
    return [each for each in manifests if each["kind"] == kind]


def group_of(lws, group=0, indexes=None, *, size=None, annotations=None):
    """The pods of one group of a LeaderWorkerSet."""
    name, spec = lws["metadata"]["name"], lws["spec"]["leaderWorkerTemplate"]
    size, leader, made = size or spec["size"], f"{name}-{group}", []
    for index in indexes or range(size):
        keys = {"name": name, "group-index": group, "worker-index": index}
        labels = {f"{LWS}{key}": str(text) for key, text in keys.items()}
        notes = {f"{LWS}size": str(size), **lws["metadata"]["annotations"], **(annotations or {})}
        metadata = {"name": leader if index else name}
        parent = {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata}
        template = spec["workerTemplate"]
        template = template if index else spec.get("leaderTemplate", template)
        made.append(
            pod_of(parent, f"{leader}-{index}" if index else leader, template, labels, notes)
        )
    return made


def replicas_of(job, *roles):
    """The pods of a PyTorchJob, TFJob or MPIJob, and the Job of a launcher."""
    name, made = job["metadata"]["name"], []
    specs = next(each for key, each in job["spec"].items() if key.endswith("ReplicaSpecs"))
    for role, spec in ((key.lower(), each) for key, each in specs.items()):
        key = "job-role" if job["kind"] == "MPIJob" else "replica-type"
        labels = {f"{KUBEFLOW}job-name": name, f"{KUBEFLOW}{key}": role}
        for index in range(spec["replicas"] if not roles or role in roles else 0):
            parent, rank = job, {f"{KUBEFLOW}replica-index": str(index)}
            if role == "launcher":
                parent, rank = job_of(job, f"{name}-launcher", {"template": spec["template"]}), {}
                made.append(parent)
            made.append(pod_of(parent, f"{name}-{role}-{index}", spec["template"], labels | rank))
    return made


def ray_head(ray):
    name, labels = f"{ray['metadata']['name']}-head", {"ray.io/node-type": "head"}
    return pod_of(ray, name, ray["spec"]["headGroupSpec"]["template"], labels)


def ray_workers(ray, group, replicas=None, *, named=True):
    spec = next(each for each in ray["spec"]["workerGroupSpecs"] if each["groupName"] == group)
    made = []
    for replica in replicas or range(spec["replicas"]):
        labels = {"ray.io/node-type": "worker", "ray.io/group": group}
        labels |= {"ray.io/worker-group-replica-name": f"{group}-{replica}"} if named else {}
        for host in range(spec.get("numOfHosts", 1)):
            made.append(pod_of(ray, f"{group}-{replica}-{host}", spec["template"], labels))
    return made


def spark_pods(application, executors, selector="spark-1"):
    """The driver and its executors. Without an application, as `spark-submit` makes them."""
    labels = {"spark-app-selector": selector}
    parent = application or {"apiVersion": "v1", "kind": "None", "metadata": {"name": ""}}
    if application:
        labels["sparkoperator.k8s.io/app-name"] = application["metadata"]["name"]
    driver = pod_of(parent, f"{selector}-driver", template_of(), labels | {"spark-role": "driver"})
    if not application:
        del driver["metadata"]["ownerReferences"]
    labels["spark-role"] = "executor"
    names = (f"{selector}-exec-{number}" for number in range(executors))
    return [driver, *(pod_of(driver, name, template_of(), labels) for name in names)]
