"""Keeps uploaded versions and settings in a folder or a bucket. Runs in the server."""
