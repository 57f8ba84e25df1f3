"""Plays Kubernetes' workload controllers, which create pods and replace them."""
