"""Finds the objects in files and folders, and names the file when one of them is wrong."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from muster.kube.documents import read_documents
from muster.model.errors import InputError, quoted

_SUFFIXES = (".yaml", ".yml", ".json")


class Manifest(Struct, frozen=True):
    source: str
    body: dict[str, Any]

    @property
    def kind(self) -> str:
        return str(self.body["kind"])

    @property
    def metadata(self) -> dict[str, Any]:
        metadata = self.body.setdefault("metadata", {})
        if not isinstance(metadata, dict):
            raise InputError(f"{self.source}: the metadata of a {self.kind} is not a mapping")
        return metadata

    @property
    def label(self) -> str:
        return f"{self.kind} {quoted(self.metadata.get('name', '(unnamed)'))}"

    def error(self, problem: object) -> InputError:
        return InputError(f"{self.source}: {self.label}: {problem}")


def read_manifests(paths: Iterable[Path]) -> list[Manifest]:
    files = dict.fromkeys(file for path in paths for file in _files(path))
    return [
        manifest
        for file in files
        for document in read_documents(file)
        for manifest in _objects(str(file), document, {})
    ]


def _files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = [
            each
            for each in sorted(path.rglob("*"))
            if each.suffix.lower() in _SUFFIXES
            and not any(part.startswith(".") for part in each.relative_to(path).parts)
            and each.is_file()
        ]
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    if not files:
        raise InputError(f"{path}: this folder has no .yaml, .yml or .json file")
    return files


def _objects(source: str, document: object, implied: dict[str, Any]) -> Iterator[Manifest]:
    if isinstance(document, list):
        for item in document:
            yield from _objects(source, item, implied)
        return
    body = implied | document if isinstance(document, dict) else {}
    kind = body.get("kind")
    if not isinstance(kind, str) or not isinstance(body.get("apiVersion"), str):
        raise InputError(f"{source}: {quoted(document)} lacks the apiVersion and kind of an object")
    if kind.endswith("List") and "spec" not in body:
        # The items of a typed list, such as a PodList, do not repeat their kind.
        of_kind = {"apiVersion": body["apiVersion"], "kind": kind.removesuffix("List")}
        yield from _objects(source, body.get("items", []), of_kind if kind != "List" else {})
    else:
        yield Manifest(source, body)
