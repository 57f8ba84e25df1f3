"""What the API server and the Job controller would do to manifests before a scheduler sees them."""

import copy
from collections import Counter
from collections.abc import Iterator

import msgspec

from muster.kube import kinds
from muster.model.catalog import Job
from muster.model.errors import InputError, quoted
from muster.simulator.manifests import Manifest
from muster.state.events import EntryUpdated, Event, PodUpdated

_KINDS = {
    (kind.api_version, kind.name): kind for kind in (*kinds.BUILT_IN, *kinds.POD_GROUPS.values())
}
_SYSTEM_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}
_MOST_PODS_OF_A_JOB = 100_000


class Admitted(msgspec.Struct, frozen=True):
    events: list[Event]
    ignored: Counter[str]  # Objects of kinds that scheduling does not read.


def admit(manifests: list[Manifest]) -> Admitted:
    objects: dict[tuple[kinds.Kind, str, str], Manifest] = {}
    ignored: Counter[str] = Counter()
    for number, manifest in enumerate(manifests):
        if kind := _KINDS.get((manifest.body["apiVersion"], manifest.kind)):
            _store(objects, kind, manifest, number)
        else:
            ignored[f"{manifest.kind} ({manifest.body['apiVersion']})"] += 1

    priorities = _priorities(manifests)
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
    for namespace in sorted({key[1] for key in objects} - {""}):
        if (kinds.NAMESPACE, "", namespace) not in objects:
            implied = Manifest("", {"kind": "Namespace", "metadata": {"name": namespace}})
            events.append((implied, _event(kinds.NAMESPACE, implied, priorities)))
    return Admitted([event for _, event in events], ignored)


def _store(
    objects: dict[tuple[kinds.Kind, str, str], Manifest],
    kind: kinds.Kind,
    manifest: Manifest,
    number: int,
) -> None:
    metadata = manifest.metadata
    if "generateName" in metadata:
        metadata.setdefault("name", f"{metadata['generateName']}{number}")
    if not metadata.get("name"):
        raise manifest.error("it has no metadata.name")
    metadata["namespace"] = (metadata.get("namespace") or "default") if kind.namespaced else ""
    key = kind, str(metadata["namespace"]), str(metadata["name"])
    metadata.setdefault("uid", f"{kind.api_version}/{kind.name}/{key[1]}/{key[2]}")
    first = objects.setdefault(key, manifest)
    if first.body != manifest.body:
        raise manifest.error(f"it differs from an object of the same name in {first.source}")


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
    """The pods that a Job would run first, unless it is suspended or has run before."""
    spec = manifest.body.get("spec", {})
    if spec.get("suspend") or manifest.body.get("status"):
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
            creationTimestamp=manifest.metadata.get("creationTimestamp"),
            ownerReferences=[{"kind": "Job", "name": name, "uid": job.uid, "controller": True}],
        )
        if isinstance(labels := pod.metadata.setdefault("labels", {}), dict):
            labels.update({"job-name": name, "batch.kubernetes.io/job-name": name})
        yield pod
