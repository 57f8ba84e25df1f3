"""What the API server and the controllers would do to manifests before a scheduler sees them."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Sequence

import msgspec

from muster.framework import Framework
from muster.framework.config import Config
from muster.framework.guard import PluginError
from muster.kube import kinds
from muster.kube.wire.probes import startup_seconds
from muster.model.catalog import PriorityClass
from muster.model.errors import InputError, quoted
from muster.model.maintenance import MAINTENANCE
from muster.model.wire import Metadata, timestamp
from muster.simulator.controllers.base import OwnerSpec
from muster.simulator.controllers.manager import Controllers
from muster.simulator.controllers.operators.base import CLUSTER_SCOPED
from muster.simulator.controllers.operators.manager import CUSTOM, OPERATORS
from muster.simulator.manifests import Manifest
from muster.simulator.owners import APPS, read_operated, read_owner
from muster.state.events import EntryUpdated, Event

_SYSTEM_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}
_CREATED = "creationTimestamp"
_OWNERS = {("batch/v1", "Job"), *(("apps/v1", kind) for kind in APPS)}

_Objects = dict[tuple[str, str, str, str], Manifest]  # By API version, kind, namespace and name.


class Admitted(msgspec.Struct, frozen=True):
    events: list[Event]
    ignored: Counter[str]  # Objects of kinds that scheduling does not read.
    # Those of the events that are StatefulSets' claims, which are made only if they are absent.
    claims: list[Event]


def admit(
    manifests: list[Manifest],
    surroundings: Sequence[Manifest] = (),
    framework: Framework | None = None,
    now: float = 0.0,
) -> Admitted:
    """`surroundings` are the Namespaces and PriorityClasses that exist already.

    Maintenance windows have dates, so beside them, work that has none is created `now`.
    """
    framework = framework or Framework(Config())
    known = kinds.by_type(kinds.watched(framework))
    objects: _Objects = {}
    ignored: Counter[str] = Counter()
    for number, manifest in enumerate(manifests):
        version = manifest.body["apiVersion"]
        if kind := known.get((version, manifest.kind)):
            _store(objects, manifest, number, namespaced=kind.namespaced)
        elif version == "apps/v1" and manifest.kind in APPS:
            _store(objects, manifest, number, namespaced=True)
        elif _is_operated(manifest):
            _store(objects, manifest, number, namespaced=manifest.kind not in CLUSTER_SCOPED)
        else:
            ignored[f"{manifest.kind} ({version})"] += 1

    _assign_uids(objects)
    nodes = (each.metadata.get("annotations") for each in manifests if each.kind == "Node")
    annotated = any(isinstance(each, dict) and MAINTENANCE in each for each in nodes)
    _assign_times(list(objects.values()), now if annotated or framework.maintenance.windows else 0)
    priorities = _priorities([*surroundings, *manifests])
    api = _ApiServer(framework, known, objects, priorities)
    watched = ((known.get(key[:2]), each) for key, each in objects.items())
    events = [_event(kind, each, priorities) for kind, each in watched if kind]
    deployments = {f"{key[2]}/{key[3]}" for key in objects if key[:2] == ("apps/v1", "Deployment")}
    for key, manifest in objects.items():
        if key[:2] == ("v1", "Pod"):
            events += api.absent(_created_for(manifest, framework))
        elif spec := api.owner_spec(manifest, deployments):
            events.append(EntryUpdated(spec))
    events += Controllers(events).first_pods()
    existing = {each.metadata["name"] for each in surroundings if each.kind == "Namespace"}
    for namespace in sorted({key[2] for key in objects} - {"", *existing}):
        header = {"apiVersion": "v1", "kind": "Namespace"}
        events += api.absent([Manifest("", header | {"metadata": {"name": namespace}})])
    built_in = (EntryUpdated(PriorityClass(*each)) for each in _SYSTEM_PRIORITIES.items())
    return Admitted([*built_in, *events], ignored, list(api.claims))


class _ApiServer:
    """Admits what controllers and operators create, at the start and during a run."""

    def __init__(
        self,
        framework: Framework,
        known: dict[tuple[str, str], kinds.Kind],
        given: _Objects,
        priorities: dict[str, object],
    ) -> None:
        self.claims: list[Event] = []
        self.startup_seconds: dict[str, float] = {}
        self._framework, self._known = framework, known
        self._given, self._priorities = given, priorities
        self._numbers = itertools.count()

    def absent(self, made: Iterable[Manifest]) -> list[Event]:
        return [
            event for each in made if _key(each) not in self._given for event in self.update(each)
        ]

    def owner_spec(self, manifest: Manifest, deployments: Container[str] = ()) -> OwnerSpec | None:
        if _key(manifest)[:2] in _OWNERS:
            return read_owner(manifest, deployments, self._admit_pod)
        return read_operated(manifest, self) if _is_operated(manifest) else None

    def create(self, manifest: Manifest) -> list[Event]:
        manifest.metadata["uid"] = "/".join([*_key(manifest), str(next(self._numbers))])
        if manifest.kind == "Pod":
            return self._admit_pod(manifest, [])
        spec = self.owner_spec(manifest)
        return [*self.update(manifest), *([EntryUpdated(spec)] if spec else [])]

    def update(self, manifest: Manifest) -> list[Event]:
        kind = self._known.get(_key(manifest)[:2])
        return [_event(kind, manifest, self._priorities)] if kind else []

    def delete(self, manifest: Manifest) -> list[Event]:
        kind = self._known.get((key := _key(manifest))[:2])
        return [kind.removed(key[2], key[3], manifest.metadata["uid"])] if kind else []

    def _admit_pod(self, pod: Manifest, claims: list[Manifest]) -> list[Event]:
        event, lasting = _event(kinds.POD, pod, self._priorities), self.absent(claims)
        self.claims += lasting
        if seconds := startup_seconds(pod.body["spec"].get("containers")):
            self.startup_seconds[pod.metadata["uid"]] = seconds
        return [*lasting, *self.absent(_created_for(pod, self._framework)), event]


def _is_operated(manifest: Manifest) -> bool:
    return bool(CUSTOM.get(manifest.kind) == manifest.body["apiVersion"])


def _key(manifest: Manifest) -> tuple[str, str, str, str]:
    namespace, name = (str(manifest.metadata.get(key, "")) for key in ("namespace", "name"))
    return manifest.body["apiVersion"], manifest.kind, namespace, name


def _store(objects: _Objects, manifest: Manifest, number: int, *, namespaced: bool) -> None:
    metadata = manifest.metadata
    if "generateName" in metadata:
        metadata.setdefault("name", f"{metadata['generateName']}{number}")
    if not metadata.get("name"):
        raise manifest.error("it has no metadata.name")
    metadata["namespace"] = (metadata.get("namespace") or "default") if namespaced else ""
    first = objects.setdefault(_key(manifest), manifest)
    if first.body != manifest.body:
        raise manifest.error(f"it differs from an object of the same name in {first.source}")


def _assign_uids(objects: _Objects) -> None:
    """Also to an object that was copied from another and renamed, or the two would be one."""
    taken = {""}
    for key, manifest in objects.items():
        if str(manifest.metadata.get("uid", "")) in taken:
            manifest.metadata["uid"] = "/".join(key)
        taken.add(str(manifest.metadata["uid"]))


def _assign_times(manifests: list[Manifest], now: float) -> None:
    """What has no creationTimestamp is created with the first pod, or else the first PodGroup."""
    for wanted in (("Pod", "Job", *APPS, *OPERATORS), ("PodGroup",)):
        dated = [each for each in manifests if each.kind in wanted and _CREATED in each.metadata]
        if dated:
            start = min(dated, key=_created).metadata[_CREATED]
            for each in manifests:
                each.metadata.setdefault(_CREATED, start)
            return
    for each in manifests if now else ():
        each.metadata.setdefault(_CREATED, timestamp(now))


def _created(manifest: Manifest) -> float:
    stated = manifest.metadata[_CREATED]
    try:
        return msgspec.convert({"name": "", _CREATED: stated}, Metadata).created
    except msgspec.ValidationError as error:
        problem = f"its {_CREATED} {quoted(stated)} is not a time such as 2030-01-31T09:00:00Z"
        raise manifest.error(problem) from error


def _created_for(pod: Manifest, framework: Framework) -> list[Manifest]:
    """What controllers would make for a pod, such as the claims of ephemeral volumes."""
    try:
        return [Manifest(pod.source, each) for each in framework.simulate_creation(pod.body)]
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
