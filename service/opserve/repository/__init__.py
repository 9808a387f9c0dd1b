"""Reads the --models folders and Triton's configuration files, in the server."""
