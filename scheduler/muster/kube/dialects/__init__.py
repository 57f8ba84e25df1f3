"""One adapter for each dialect: a scheduler's own pod keys and PodGroup, as Muster's gang model."""
