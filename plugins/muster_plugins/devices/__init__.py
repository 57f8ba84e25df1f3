"""Dynamic Resource Allocation: the devices that pods claim."""
