"""Muster: a Kubernetes gang scheduler for shared GPU clusters."""
