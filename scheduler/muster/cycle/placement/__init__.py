"""Finds nodes for the members of an attempt, on a draft. Nothing here evicts."""
