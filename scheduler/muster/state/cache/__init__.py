"""What the cluster holds: pods, nodes with their cards, holds, and the objects to look up."""
