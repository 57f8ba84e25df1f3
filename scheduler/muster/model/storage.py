"""Volumes and claims, and the writes that tie them to a node before a pod is bound."""

from muster.model.catalog import Entry


class StorageEntry(Entry, frozen=True):
    """A change to any of these is a `Change.STORAGE`."""
