"""The core, with the API server's and the Job controller's parts for units that have no pods."""

import copy

from muster.kube.dialects.membership import ADAPTERS
from muster.kube.wire.job_patches import mark_patch
from muster.state import effects
from tests.support.core import Core, _name
from tests.support.manifests import owned_by, pod_group, queued_job


class Admitting(Core):
    def __init__(self, *manifests, **options):
        self.resumed = []
        self.refuses_writes = False
        super().__init__(*manifests, **options)

    def start(self, name, count=None, *, first=0):
        """Create a Job's pods."""
        job = self.objects["Job", name]
        metadata = job["metadata"]
        for index in range(first, first + (count or job["spec"]["parallelism"])):
            pod = copy.deepcopy(job["spec"]["template"]) | {"apiVersion": "v1", "kind": "Pod"}
            pod["metadata"] |= owned_by("Job", metadata["name"], metadata["uid"])
            pod["metadata"].update(name=f"{metadata['name']}-{index}")
            pod["metadata"].update(namespace=metadata["namespace"])
            self.add(pod, run=False)
        self.run()

    def finish(self, name):
        pods = [key for kind, key in self.objects if kind == "Pod" and key.startswith(f"{name}-")]
        self.delete("Pod", *pods)
        done = {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
        self.patch("Job", name, done)

    def events(self, name):
        key = name if "/" in name else f"default/{name}"
        reports = self.emitted(effects.ReportJob)
        return [(each.reason, each.message) for each in reports if each.job.key == key]

    def phase(self, name):
        return self.objects["PodGroup", name].get("status", {}).get("phase")

    def _perform(self, effect):
        if isinstance(effect, effects.MarkJob):
            if self.state.wants_mark(effect.job) and not self.refuses_writes:
                self._mark(effect.job)
        elif isinstance(effect, effects.ReportProgress):
            self._report(effect.group, effect.progress)
        else:
            super()._perform(effect)

    def _mark(self, job):
        name = _name(job.namespace, job.name)
        if job.workload.waits:
            self.resumed.append(name)
        self.patch(job.kind.name, name, mark_patch(job, self.now), run=False)

    def _report(self, group, progress):
        report = ADAPTERS[group.key.dialect].report(group, progress, self.now)
        if any(group.status.get(field) != value for field, value in report.status.items()):
            patch = {"metadata": {"annotations": report.annotations}, "status": report.status}
            self.patch("PodGroup", _name(*group.key[:2]), patch, run=False)


def jobs(count, prefix="j", team="team", **options):
    return [queued_job(f"{prefix}{n}", team, **options) for n in range(count)]


def group(name, gpus, **spec):
    return pod_group("volcano", name, gpus, minResources={"nvidia.com/gpu": gpus}, **spec)


def with_volcano(*manifests, **options):
    return Admitting(*manifests, scheduler_names=("muster", "volcano"), **options)
