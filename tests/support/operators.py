"""Builders for operators' objects. A `template` is a `pod`, by default one with one GPU."""

import copy

from muster.simulator.controllers.operators.base import API_VERSIONS
from tests.support.manifests import pod

EXCLUSIVE_JOBS = "alpha.jobset.sigs.k8s.io/exclusive-topology"
EXCLUSIVE_GROUPS = "leaderworkerset.sigs.k8s.io/exclusive-topology"
IN_ORDER = {"startupPolicy": {"startupPolicyOrder": "InOrder"}}


def kind_of(owner):
    return f"{owner['apiVersion']}/{owner['kind']}"


def slow(template=None, seconds=3600):
    """A pod that is ready only so long after it has started."""
    template = copy.deepcopy(template or pod("", 1))
    probe = {"exec": {"command": ["true"]}, "initialDelaySeconds": seconds}
    template["spec"]["containers"][0]["readinessProbe"] = probe
    return template


def template_of(template=None):
    template = template or pod("", 1)
    metadata = {key: template["metadata"][key] for key in ("labels", "annotations")}
    return copy.deepcopy({"metadata": metadata, "spec": template["spec"]})


def owner(kind, name, *, labels=None, annotations=None, metadata=None, **spec):
    keys = {"labels": dict(labels or {}), "annotations": dict(annotations or {})}
    metadata = {"name": name, **keys, **(metadata or {})}
    return {"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata, "spec": spec}


def role(name, pods=1, template=None, *, replicas=1, after=None, **spec):
    """A replicated job. `after` maps the names that it depends on to their status."""
    job = {"parallelism": pods, "completions": pods, "template": template_of(template), **spec}
    depends = [{"name": each, "status": status} for each, status in (after or {}).items()]
    return {"name": name, "replicas": replicas, "dependsOn": depends, "template": {"spec": job}}


def job_set(name, *roles, **options):
    return owner("JobSet", name, replicatedJobs=list(roles), **options)


def train_job(name, nodes, *roles, **options):
    """With its runtime, in which the role "node" is the trainer."""
    roles = copy.deepcopy(roles or [role("node")])
    step = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    next(each for each in roles if each["name"] == "node")["template"]["metadata"] = step
    runtime = owner("TrainingRuntime", name, template={"spec": {"replicatedJobs": list(roles)}})
    reference = {"name": name, "kind": "TrainingRuntime"}
    job = owner("TrainJob", name, runtimeRef=reference, trainer={"numNodes": nodes}, **options)
    return [runtime, job]


def lws(name, replicas, size, template=None, *, leader=None, group=None, **options):
    """`group` has further fields of leaderWorkerTemplate."""
    group = {"size": size, "workerTemplate": template_of(template), **(group or {})}
    group |= {"leaderTemplate": template_of(leader)} if leader else {}
    return owner("LeaderWorkerSet", name, replicas=replicas, leaderWorkerTemplate=group, **options)


def kubeflow_job(kind, name, counts, template=None, **options):
    """`counts` has the replicas of each role."""
    field = f"{kind.removesuffix('Job').lower()}ReplicaSpecs"
    roles = {
        each: {"replicas": count, "restartPolicy": "OnFailure", "template": template_of(template)}
        for each, count in counts.items()
    }
    return owner(kind, name, **{field: roles}, **options)


def ray_group(name, replicas, template=None, **fields):
    return {"groupName": name, "replicas": replicas, "template": template_of(template), **fields}


def ray_cluster(name, *groups, head=None, **options):
    """The head asks for no GPU."""
    head = {"template": template_of(head or pod(""))}
    return owner("RayCluster", name, headGroupSpec=head, workerGroupSpecs=list(groups), **options)


def ray_job(name, *groups, head=None, submitter=None, **options):
    cluster = ray_cluster(name, *groups, head=head)["spec"]
    submitter = template_of(submitter or pod(""))
    return owner("RayJob", name, rayClusterSpec=cluster, submitterPodTemplate=submitter, **options)


def spark(name, executors, role=None, driver=None, **options):
    """`role` has further fields of the executors, and of the driver unless that is given."""
    each = {"schedulerName": "muster", "gpu": {"name": "nvidia.com/gpu", "quantity": 1}}
    each |= role or {}
    executor = each | {"instances": executors}
    return owner("SparkApplication", name, driver=driver or each, executor=executor, **options)
