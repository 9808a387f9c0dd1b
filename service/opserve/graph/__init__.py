"""Specs, the builder and graph inspection, with no I/O and no server."""
