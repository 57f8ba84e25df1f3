"""The built-in policy. Each plugin is found by entry point, as a third party's is."""
