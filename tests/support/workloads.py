"""Builders for Jobs, their owners and disruption budgets, and keywords that `pod` often takes."""

from tests.support.manifests import owned_by, pod

UNREACHABLE = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}


def in_queue(name, **labels):
    """The keywords for a pod that names a queue."""
    return {"labels": {"muster.dev/queue": name, **labels}}


def in_namespace(name):
    return {"metadata": {"namespace": name}}


def member(gpus=1, gang="g", *, settings=None, labels=None, **options):
    """A template that names a gang and states no size. `settings` are muster.dev keys."""
    annotations = {f"muster.dev/{key}": value for key, value in (settings or {}).items()}
    labels = {"muster.dev/pod-group": gang, **(labels or {})}
    return pod("", gpus, labels=labels, annotations=annotations, **options)


def job(name, pods, template=None, *, metadata=None, **spec):
    """A Job that is not suspended. By default its pods take one GPU each, in the gang "g"."""
    template = template or member()
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {
            "parallelism": pods,
            "completions": pods,
            "template": {
                "metadata": {key: template["metadata"][key] for key in ("labels", "annotations")},
                "spec": template["spec"] | {"restartPolicy": "Never"},
            },
            **spec,
        },
    }


def run_of(cron_job):
    """The `metadata` of a Job that a CronJob made."""
    metadata = owned_by("CronJob", cron_job)
    metadata["ownerReferences"][0]["apiVersion"] = "batch/v1"
    return metadata


def disruption_budget(allowed, name="budget", **labels):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}},
        "status": {"disruptionsAllowed": allowed},
    }
