"""Everything that knows Kubernetes' wire format or talks to its API server."""
