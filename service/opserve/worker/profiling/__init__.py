"""Profiles sampled runs, in a worker."""
