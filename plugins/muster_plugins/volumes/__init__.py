"""Persistent volumes: where a pod's claims let it run, and what must be ready before its bind."""

from muster_plugins.volumes.plugin import Volumes

__all__ = ["Volumes"]
