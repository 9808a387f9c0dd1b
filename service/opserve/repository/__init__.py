"""Reads the --models folders and Triton's configuration files. Runs in the server."""
