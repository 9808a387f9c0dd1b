"""Decides from a model's graph whether requests can be merged into one batch. Runs in a worker."""
