"""What is true now: events go in, effects come out."""
