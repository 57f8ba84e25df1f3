"""One data centre's own rules for Muster."""
