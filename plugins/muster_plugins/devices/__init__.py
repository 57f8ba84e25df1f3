"""Dynamic Resource Allocation: the devices that pods claim.

`amender` follows the objects, and turns claims into requests and devices into allocatable. `plugin`
has the hooks of a cycle, which `placement` answers by asking `allocator` about one node at a time.
`writes` decides what a committed plan writes to its claims.
"""
