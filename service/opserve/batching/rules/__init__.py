"""The batching rules, which say what each op does to the batch axis. They run in a worker.

Each module covers one family of ops and lists its rules in `RULES`, which `table` collects.
"""
