"""What the API server and the Job controller would do to manifests before a scheduler sees them."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from muster.framework import Framework
from muster.framework.config import Config
from muster.framework.guard import PluginError
from muster.kube import kinds
from muster.kube.dialects.settings import QUEUE
from muster.model.catalog import Job, PriorityClass
from muster.model.errors import InputError, quoted
from muster.model.wire import Metadata
from muster.simulator.manifests import Manifest
from muster.state.events import EntryUpdated, Event, PodUpdated

_SYSTEM_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}
_MOST_PODS_OF_A_JOB = 100_000
_CREATED = "creationTimestamp"

_Objects = dict[tuple[kinds.Kind, str, str], Manifest]  # By kind, namespace and name.


class Admitted(msgspec.Struct, frozen=True):
    events: list[Event]
    ignored: Counter[str]  # Objects of kinds that scheduling does not read.


def admit(
    manifests: list[Manifest],
    surroundings: Sequence[Manifest] = (),
    framework: Framework | None = None,
) -> Admitted:
    """`surroundings` are the Namespaces and PriorityClasses that exist already."""
    framework = framework or Framework(Config())
    known = {(kind.api_version, kind.name): kind for kind in kinds.watched(framework)}
    objects: _Objects = {}
    ignored: Counter[str] = Counter()
    for number, manifest in enumerate(manifests):
        if kind := known.get((manifest.body["apiVersion"], manifest.kind)):
            _store(objects, kind, manifest, number)
        else:
            ignored[f"{manifest.kind} ({manifest.body['apiVersion']})"] += 1

    _assign_uids(objects)
    _assign_times(list(objects.values()))
    priorities = _priorities([*surroundings, *manifests])
    events = [(each, _event(kind, each, priorities)) for (kind, *_), each in objects.items()]
    pods = [event.pod for _, event in events if isinstance(event, PodUpdated)]
    owners = {(pod.namespace, owner.kind, owner.name) for pod in pods for owner in pod.owners}
    for manifest, event in list(events):
        if isinstance(event, EntryUpdated) and isinstance(event.entry, Job):
            namespace, name = event.entry.key.split("/", 1)
            for pod in (
                () if (namespace, "Job", name) in owners else _pods_of(manifest, event.entry)
            ):
                _store(objects, kinds.POD, pod, 0)
                events.append((pod, _event(kinds.POD, pod, priorities)))
    for manifest in _created_for_pods(objects, framework):
        kind, metadata = known.get((manifest.body["apiVersion"], manifest.kind)), manifest.metadata
        if (
            kind
            and (kind, str(metadata.get("namespace", "")), str(metadata.get("name"))) not in objects
        ):
            events.append((manifest, _event(kind, manifest, priorities)))
    existing = {each.metadata["name"] for each in surroundings if each.kind == "Namespace"}
    for namespace in sorted({key[1] for key in objects} - {"", *existing}):
        if (kinds.NAMESPACE, "", namespace) not in objects:
            implied = Manifest("", {"kind": "Namespace", "metadata": {"name": namespace}})
            events.append((implied, _event(kinds.NAMESPACE, implied, priorities)))
    built_in = (EntryUpdated(PriorityClass(*each)) for each in _SYSTEM_PRIORITIES.items())
    return Admitted([*built_in, *(event for _, event in events)], ignored)


def _store(objects: _Objects, kind: kinds.Kind, manifest: Manifest, number: int) -> None:
    metadata = manifest.metadata
    if "generateName" in metadata:
        metadata.setdefault("name", f"{metadata['generateName']}{number}")
    if not metadata.get("name"):
        raise manifest.error("it has no metadata.name")
    metadata["namespace"] = (metadata.get("namespace") or "default") if kind.namespaced else ""
    key = kind, str(metadata["namespace"]), str(metadata["name"])
    first = objects.setdefault(key, manifest)
    if first.body != manifest.body:
        raise manifest.error(f"it differs from an object of the same name in {first.source}")


def _assign_uids(objects: _Objects) -> None:
    """Also to an object that was copied from another and renamed, or the two would be one."""
    taken = {""}
    for (kind, namespace, name), manifest in objects.items():
        if str(manifest.metadata.get("uid", "")) in taken:
            manifest.metadata["uid"] = f"{kind.api_version}/{kind.name}/{namespace}/{name}"
        taken.add(str(manifest.metadata["uid"]))


def _assign_times(manifests: list[Manifest]) -> None:
    """What has no creationTimestamp is created with the first pod, or else the first PodGroup."""
    for wanted in (("Pod", "Job"), ("PodGroup",)):
        dated = [each for each in manifests if each.kind in wanted and _CREATED in each.metadata]
        if dated:
            start = min(dated, key=_created).metadata[_CREATED]
            for each in manifests:
                each.metadata.setdefault(_CREATED, start)
            return


def _created(manifest: Manifest) -> float:
    stated = manifest.metadata[_CREATED]
    try:
        return msgspec.convert({"name": "", _CREATED: stated}, Metadata).created
    except msgspec.ValidationError as error:
        problem = f"its {_CREATED} {quoted(stated)} is not a time such as 2030-01-31T09:00:00Z"
        raise manifest.error(problem) from error


def _created_for_pods(objects: _Objects, framework: Framework) -> Iterator[Manifest]:
    """What controllers would make for the pods, such as the claims of ephemeral volumes."""
    for pod in [each for key, each in objects.items() if key[0] is kinds.POD]:
        try:
            yield from (
                Manifest(pod.source, each) for each in framework.simulate_creation(pod.body)
            )
        except PluginError as error:
            complaint = isinstance(error.__cause__, InputError)
            raise pod.error(error.__cause__ if complaint else error) from error


def _priorities(manifests: list[Manifest]) -> dict[str, object]:
    """The value of each PriorityClass, and under "" that of the global default."""
    values: dict[str, object] = {"": 0, **_SYSTEM_PRIORITIES}
    for each in manifests:
        if each.kind == "PriorityClass":
            values[str(each.metadata.get("name"))] = each.body.get("value", 0)
            if each.body.get("globalDefault"):
                values[""] = each.body.get("value", 0)
    return values


def _event(kind: kinds.Kind, manifest: Manifest, priorities: dict[str, object]) -> Event:
    for table in ("labels", "annotations"):
        entries = manifest.metadata.get(table, {})
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if not isinstance(value, str):
                raise manifest.error(
                    f"the value of {quoted(key)} must be a string: put it in quotes"
                )
    spec = manifest.body.get("spec")
    if kind is kinds.POD and isinstance(spec, dict) and "priority" not in spec:
        name = str(spec.get("priorityClassName", ""))
        if name not in priorities:
            raise manifest.error(f"no manifest defines its PriorityClass {quoted(name)}")
        spec["priority"] = priorities[name]
    try:
        return kind.updated(msgspec.json.encode(manifest.body))
    except (msgspec.MsgspecError, InputError, TypeError, UnicodeError) as error:
        raise manifest.error(error) from error


def _pods_of(manifest: Manifest, job: Job) -> Iterator[Manifest]:
    """The pods that a Job would run first, unless it is paused or has run before."""
    spec = manifest.body.get("spec", {})
    queued = job.workload if job.workload and job.workload.waits else None
    if not queued and (spec.get("suspend") or manifest.body.get("status")):
        return
    if not isinstance(spec.get("template"), dict):
        raise manifest.error("it has no spec.template")
    if job.concurrency > _MOST_PODS_OF_A_JOB:
        raise manifest.error(f"it runs more than {_MOST_PODS_OF_A_JOB:,} pods at once")
    name = manifest.metadata["name"]
    for index in range(job.concurrency):
        pod = Manifest(manifest.source, copy.deepcopy(spec["template"]) | {"kind": "Pod"})
        pod.metadata.update(
            name=f"{name}-{index}",
            namespace=manifest.metadata["namespace"],
            uid=f"{job.uid}/{index}",
            creationTimestamp=manifest.metadata.get("creationTimestamp"),
            ownerReferences=[{"kind": "Job", "name": name, "uid": job.uid, "controller": True}],
        )
        if isinstance(labels := pod.metadata.setdefault("labels", {}), dict):
            labels.update({"job-name": name, "batch.kubernetes.io/job-name": name})
            labels.update({QUEUE: queued.queue} if queued else {})
        yield pod
