"""Serves HTTP, in the server process: the routes, the access rules and the limits."""
