"""Builds graphs from Python, in the user's process."""
