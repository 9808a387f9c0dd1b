"""Tries the rewrites of `opserve.optimize` on a model, and keeps those that pay. Runs in a worker."""
