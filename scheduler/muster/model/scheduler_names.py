"""The values of `spec.schedulerName` that need no configuration."""

MUSTER = "muster"
KUBE_SCHEDULER = "default-scheduler"
