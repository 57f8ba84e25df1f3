"""A real control plane on loopback, with pretend nodes."""
