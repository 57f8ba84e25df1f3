"""The node daemon: it gives each container the card that the scheduler chose, and its cap."""
