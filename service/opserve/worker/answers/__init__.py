"""Compares a model's answers with those that its training library gave. Runs in a worker."""
