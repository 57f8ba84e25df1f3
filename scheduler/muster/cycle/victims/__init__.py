"""Decides which running pods may be evicted, and finds the cheapest set that makes room."""
