"""The node daemon, which gives each container the card that the scheduler chose, and its cap."""
