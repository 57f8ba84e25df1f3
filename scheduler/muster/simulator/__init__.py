"""The offline driver: the same core, on a virtual clock."""
