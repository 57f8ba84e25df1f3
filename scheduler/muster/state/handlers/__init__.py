"""Tells each room what an event or a deadline means for it, and in which order."""
