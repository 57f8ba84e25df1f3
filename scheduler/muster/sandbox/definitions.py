"""Muster's own CustomResourceDefinition, for a cluster that does not have the chart."""

from importlib.resources import files
from typing import Any

import yaml


def queue_definition() -> dict[str, Any]:
    """In a checkout, queues.yaml is a symlink to the chart's file. A wheel has a copy."""
    text = files("muster.sandbox").joinpath("queues.yaml").read_text(encoding="utf-8")
    definition: dict[str, Any] = yaml.safe_load(text)
    return definition
