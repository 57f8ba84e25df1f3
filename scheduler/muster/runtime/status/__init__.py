"""The cluster at a glance: one census, read by both the status page and the metrics."""
