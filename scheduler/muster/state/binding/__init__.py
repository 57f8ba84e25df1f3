"""A plan from its commit until its pods are bound, and what becomes of a gang that lacks some."""
