"""The service: the actor, its workers, and what it serves and exports."""
