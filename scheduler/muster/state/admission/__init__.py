"""One pipeline for all that waits: gangs, suspended Jobs, and PodGroups that have no pods yet."""
