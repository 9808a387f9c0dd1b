"""Starts, watches and stops workers, from the server."""
