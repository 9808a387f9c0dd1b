"""Runs in a worker process, which either serves one model version or does one job, such as a build."""
