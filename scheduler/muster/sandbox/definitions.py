"""CustomResourceDefinitions, for a cluster that has neither the chart nor the job operators."""

from importlib.resources import files
from typing import Any

import yaml

# The API server asks for this in groups under k8s.io, such as Spark's.
_UNAPPROVED = {"api-approved.kubernetes.io": "unapproved, for a local sandbox only"}


def queue_definition() -> dict[str, Any]:
    """In a checkout, queues.yaml is a symlink to the chart's file. A wheel has a copy."""
    text = files("muster.sandbox").joinpath("queues.yaml").read_text(encoding="utf-8")
    definition: dict[str, Any] = yaml.safe_load(text)
    return definition


def plural(kind: str) -> str:
    return f"{kind.lower()}s"


def minimal_definition(api_version: str, kind: str, *, namespaced: bool) -> dict[str, Any]:
    """It keeps every field, and neither checks nor defaults any."""
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural(kind)}.{group}", "annotations": _UNAPPROVED},
        "spec": {
            "group": group,
            "scope": "Namespaced" if namespaced else "Cluster",
            "names": {"kind": kind, "plural": plural(kind)},
            "versions": [served | {"subresources": {"status": {}}}],
        },
    }
