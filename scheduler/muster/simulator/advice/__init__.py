"""What would let a waiting gang start. Nothing is suggested that has not worked on a copy."""
