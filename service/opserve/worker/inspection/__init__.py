"""Runs one input in a worker of its own, and reports on every tensor of the graph."""
