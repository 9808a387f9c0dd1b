"""Reads and writes JSON specs, in a worker or in the user's process."""
