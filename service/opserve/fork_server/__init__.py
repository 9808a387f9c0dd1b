"""Runs in the fork server, the process that imports the runtime once and forks every worker."""
