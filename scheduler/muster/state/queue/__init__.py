"""The order in which workloads are tried, and when one that was refused is tried again."""
