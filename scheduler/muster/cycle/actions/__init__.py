"""The built-in actions. Each is one way to find room, and only they set the outcome of a cycle."""
