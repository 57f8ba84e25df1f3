"""Wire structs and conversions that all decoders share, those of plugins included."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TypeAlias, TypeVar

import msgspec

from muster.model.errors import InputError
from muster.model.pods import Owner
from muster.model.resources import from_milli, parse_milli
from muster.model.selectors import LabelSelector, NodeTerm, Requirement

Raw: TypeAlias = bytes | msgspec.Raw  # One object's JSON.
# The API server sends strings, but people write numbers in manifests.
Quantities: TypeAlias = dict[str, str | int | float]


class Wire(msgspec.Struct, rename="camel", frozen=True, gc=False):
    """Fields that a struct does not name are skipped without being built."""


class Metadata(Wire, frozen=True):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()

    @property
    def key(self) -> str:
        return object_key(self.namespace, self.name)

    @property
    def created(self) -> float:
        return seconds_of(self.creation_timestamp) or 0.0


class PartialObject(Wire, frozen=True):
    """Any API object, of which only the metadata is read."""

    metadata: Metadata


class Selector(Wire, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def read(self, *more: Requirement) -> LabelSelector:
        requirements = (*equalities(self.match_labels), *self.match_expressions, *more)
        return LabelSelector(tuple(dict.fromkeys(requirements)))


class NodeSelector(Wire, frozen=True):
    node_selector_terms: tuple[NodeTerm, ...] | None = None


class Versioned(Wire, frozen=True):
    """A JSON document that Muster stores in a ConfigMap."""

    version: int


class NewerVersionError(InputError):
    """A later release has stored the document."""


V = TypeVar("V", bound=Versioned)


def read_versioned(text: str, document: type[V], supported: int) -> V:
    try:
        if (version := msgspec.json.decode(text, type=Versioned).version) != supported:
            kind = NewerVersionError if version > supported else InputError
            raise kind(f"it has version {version}, and this release reads {supported}")
        return msgspec.json.decode(text, type=document)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"it is damaged: {error}") from error


def object_key(namespace: str, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def equalities(labels: Mapping[str, str]) -> tuple[Requirement, ...]:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def read_milli(quantities: Quantities) -> dict[str, int]:
    return {name: parse_milli(str(quantity)) for name, quantity in quantities.items()}


def read_resources(quantities: Quantities) -> dict[str, int]:
    return from_milli(read_milli(quantities))


def seconds_of(moment: datetime | None) -> float | None:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
