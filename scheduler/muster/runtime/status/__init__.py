"""The cluster at a glance: one overview, read by both the status page and the metrics."""
