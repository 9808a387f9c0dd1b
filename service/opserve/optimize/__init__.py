"""Rewrites of a graph that may make it faster, one in each file. They run in a worker.

Each takes an `Editor`, and says whether it changed anything. `worker/optimizing` measures the result.
"""
