"""The process that imports the runtime once, and forks every worker."""
