"""Each gang's members, phase and quorum, and which gangs start together."""
