"""Checks a model and tries it out, in the worker that loads it."""
