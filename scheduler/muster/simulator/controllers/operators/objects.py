"""The objects that operators see, indexed by name and by owner."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

Body: TypeAlias = dict[str, Any]
Key: TypeAlias = tuple[str, str, str]  # A kind, a namespace and a name.


def merged(body: Body, patch: Body) -> Body:
    """A JSON merge patch. Neither argument is changed."""
    result = dict(body)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            old = body.get(key)
            result[key] = merged(old if isinstance(old, dict) else {}, value)
        else:
            result[key] = value
    return result


class Object:
    def __init__(self, body: Body) -> None:
        metadata = body["metadata"]
        self.body = body
        self.kind: str = body["kind"]
        self.namespace: str = metadata.get("namespace", "")
        self.name: str = metadata.get("name", "")  # A webhook sees a pod before it is named.
        self.uid: str = metadata.get("uid", "")
        self.key: Key = self.kind, self.namespace, self.name
        self.labels: dict[str, str] = metadata.get("labels", {})
        self.annotations: dict[str, str] = metadata.get("annotations", {})
        self.terminating = "deletionTimestamp" in metadata
        self.spec: Body = body.get("spec", {})
        self.status: Body = body.get("status", {})
        references = metadata.get("ownerReferences", ())
        self.owner: Body | None = next((r for r in references if r.get("controller")), None)

    @property
    def owner_key(self) -> Key | None:
        return (self.owner["kind"], self.namespace, self.owner["name"]) if self.owner else None

    @property
    def node(self) -> str:
        return str(self.spec.get("nodeName", ""))

    @property
    def ready(self) -> bool:
        return self._has("Ready") and not self.terminating

    @property
    def succeeded(self) -> bool:
        phase = self.status.get("phase")
        return phase == "Succeeded" or self._has("Complete", "Completed", "Succeeded")

    @property
    def failed(self) -> bool:
        return self.status.get("phase") == "Failed" or self._has("Failed")

    @property
    def finished(self) -> bool:
        return self.succeeded or self.failed

    def _has(self, *types: str) -> bool:
        conditions = self.status.get("conditions", ())
        return any(each["type"] in types and each["status"] == "True" for each in conditions)


class Objects:
    def __init__(self) -> None:
        self.by_uid: dict[str, Object] = {}
        self._by_key: dict[Key, Object] = {}
        self._children: defaultdict[Key, dict[str, Object]] = defaultdict(dict)
        self._lost: defaultdict[str, list[Object]] = defaultdict(list)  # By their owner's UID.
        self._ever: set[str] = set()

    def put(self, new: Object) -> None:
        self.by_uid[new.uid] = self._by_key[new.key] = new
        self._ever.add(new.uid)
        if new.owner_key:
            self._children[new.owner_key][new.uid] = new

    def remove(self, old: Object) -> None:
        del self.by_uid[old.uid]
        self._lost.pop(old.uid, None)
        if self._by_key.get(old.key) is old:
            del self._by_key[old.key]
        if old.owner_key:
            del self._children[old.owner_key][old.uid]
        if owner := self.owner_of(old):
            self._lost[owner.uid].append(old)

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return self._by_key.get((kind, namespace, name))

    def owner_of(self, child: Object) -> Object | None:
        owner = self._by_key.get(child.owner_key) if child.owner_key else None
        return owner if owner and self._owns(owner, child) else None

    def lineage(self, start: Object) -> list[Object]:
        """The object, what has its owner's name now, and so on up."""
        found = [start]
        while (key := found[-1].owner_key) and (owner := self.get(*key)) and owner not in found:
            found.append(owner)
        return found

    def children(self, owner: Object, kind: str | None = None) -> list[Object]:
        named = self._children.get(owner.key, {}).values()
        return [each for each in named if kind in (None, each.kind) and self._owns(owner, each)]

    def descendants(self, root: Object) -> Iterator[Object]:
        left = self.children(root)
        while left:
            if (child := left.pop()).uid != root.uid:  # Manifests can own each other.
                yield child
                left += self.children(child)

    def lost(self, owner: Object) -> list[Object]:
        """Its children that have gone."""
        return self._lost.get(owner.uid, [])

    def domain_of(self, pod: Object, label: str) -> str | None:
        node = self.get("Node", "", pod.node)
        return node.labels.get(label) if node else None

    def _owns(self, owner: Object, child: Object) -> bool:
        """Names come back, so the UID decides, unless a manifest gives one that nothing has had."""
        uid = child.owner.get("uid") if child.owner else None
        return uid == owner.uid or uid not in self._ever
