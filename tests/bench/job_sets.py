"""A backlog of JobSets, each with its one Job and that Job's pods, as its operator makes them."""

from muster.sandbox.definitions import minimal_definition
from tests.bench.backlog import PODS_PATH, Backlog, create_all, define, post
from tests.support.operators import job_set, role
from tests.support.owned import jobs_of

_API = "jobset.x-k8s.io/v1alpha2"
_PATHS = {
    "JobSet": f"/apis/{_API}/namespaces/default/jobsets",
    "Job": "/apis/batch/v1/namespaces/default/jobs",
}


class JobSets(Backlog, frozen=True):
    annotated: bool = False  # Whether the pods name their gangs, so that no owner is needed.

    async def create_pods(self, plane, client, scheduler_name):
        await define(client, minimal_definition(_API, "JobSet", namespaced=True), _PATHS["JobSet"])
        pods = []
        for template in list(self.pod_manifests(scheduler_name))[:: self.gang_size]:
            keys = template["metadata"]["annotations"]
            template["metadata"] = {"labels": {}, "annotations": keys if self.annotated else {}}
            template["spec"]["restartPolicy"] = "Never"
            # No Job controller may add pods of its own.
            workers = role("workers", self.gang_size, template, managedBy="example.com/bench")
            owner = await _create(client, job_set(keys["muster.dev/pod-group"], workers))
            job, *members = jobs_of(owner)
            del job["metadata"]["uid"]
            uid = (await _create(client, job))["metadata"]["uid"]
            for each in members:
                each["metadata"]["ownerReferences"][0]["uid"] = uid
            pods += members
        await create_all(client, PODS_PATH, iter(pods))


async def _create(client, manifest):
    return await post(client, _PATHS[manifest["kind"]], manifest)
